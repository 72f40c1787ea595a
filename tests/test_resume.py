"""A run survives kills, signals, full disks and damage, and refuses to become another run."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import transformers

import common
import kill_runs
import tiny
from plain_rlvr import run_folder, tensor_files

pytestmark = pytest.mark.usefixtures("in_files")

FLAGS = "--steps 4 --save-every 1 --eval-every 2 --minibatch-size 6"


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(files)
        tiny.train("dapo", out, FLAGS)
    return out


def on_call(owner, name, number, action):
    """Patch a function so that `action` happens before its call of that number."""
    original, calls = getattr(owner, name), []

    def patched(*args, **kwargs):
        calls.append(1)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


@pytest.mark.parametrize(("script", "flags"), kill_runs.ONE_RANK)
def test_kills_at_random_moments_change_nothing(tmp_path, script, flags):
    kill_runs.kill_and_compare(script, flags, 1, tmp_path, random.Random(0))


@pytest.mark.parametrize(("script", "flags"), kill_runs.ONE_RANK)
def test_a_larger_steps_extends_a_run_exactly_at_an_epochs_end_and_within_one(tmp_path, script, flags):
    for out, steps in [("whole", 6), ("extended", 2), ("extended", 3), ("extended", 6)]:
        tiny.train(script, tmp_path / out, f"{flags} --steps {steps}")
    assert tiny.outcome(tmp_path / "extended") == tiny.outcome(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("owner", "name", "call", "saved"),
    [
        (common.Sampler, "evaluation_sets", 1, 0),
        (common.Sampler, "rollout", 1, 0),
        (common.Model, "zero_grad", 5, 3),  # between the two updates of step 3
        (common.Sampler, "evaluation_sets", 2, 2),
    ],
)
def test_a_signal_saves_what_is_consistent(tmp_path, unbroken, number, owner, name, call, saved):
    with on_call(owner, name, call, lambda: os.kill(os.getpid(), number)), pytest.raises(SystemExit, match="Interr"):
        tiny.train("dapo", tmp_path, f"{FLAGS} --save-every 0")
    assert os.listdir(tmp_path / "checkpoints") == [f"step_{saved}"]
    tiny.train("dapo", tmp_path, FLAGS)
    assert tiny.outcome(tmp_path) == tiny.outcome(unbroken)


def test_sigterm_to_a_job_of_two_ranks_saves_and_leaves_no_process(tmp_path):
    command = tiny.command("vapo", tmp_path, "--nproc 2 --steps 9999 --save-every 0")
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while job.poll() is None and not run_folder.read_log(tmp_path / "metrics.jsonl"):
        time.sleep(0.1)
    children = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    errors = job.communicate(timeout=120)[1]
    assert job.returncode and errors.count("Interrupted") == 1 and "Traceback" not in errors
    assert os.listdir(tmp_path / "checkpoints") == [f"step_{tiny.log(tmp_path)[-1]['step']}"]
    assert len(children) >= 4
    kill_runs.assert_all_end(children)


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, unbroken):
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with on_call(tensor_files, "save_file", 3, full), pytest.raises(SystemExit, match="step_3: No space left"):
        tiny.train("dapo", tmp_path, f"{FLAGS} --keep-checkpoints 1")
    assert os.listdir(tmp_path / "checkpoints") == ["step_2"]
    tiny.train("dapo", tmp_path, f"{FLAGS} --keep-checkpoints 1")
    assert os.listdir(tmp_path / "checkpoints") == ["step_4"]
    assert tiny.outcome(tmp_path) == tiny.outcome(unbroken)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("policy.safetensors", flip_a_bit),
        ("policy.safetensors", Path.unlink),
        ("progress.json", flip_a_bit),
        ("manifest.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, capsys, unbroken, damage, file):
    out = shutil.copytree(unbroken, tmp_path / "run")
    damage(out / "checkpoints/step_4" / file)
    with (out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "train/acc')
    tiny.train("dapo", out, FLAGS)
    assert "step_4 is damaged" in capsys.readouterr().err
    assert tiny.outcome(out) == tiny.outcome(unbroken)


def test_a_run_whose_every_checkpoint_is_damaged_is_not_overwritten(tmp_path, unbroken):
    out = shutil.copytree(unbroken, tmp_path / "run")
    for path in out.glob("checkpoints/*/policy.safetensors"):
        flip_a_bit(path)
    with pytest.raises(SystemExit, match="every checkpoint"):
        tiny.train("dapo", out, FLAGS)
    assert tiny.log(out) == tiny.log(unbroken)


def test_a_finished_run_says_so_without_loading_weights(tmp_path, capsys, unbroken):
    with mock.patch.object(common, "load_policy") as load, pytest.raises(SystemExit) as stop:
        tiny.train("dapo", shutil.copytree(unbroken, tmp_path / "run"), FLAGS)
    assert stop.value.code == 0 and not load.called and "has finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "flags", "named"),
    [
        ("dapo", "--lr 0.002", "--lr was 0.001, now 0.002"),
        ("dapo", "--data test.jsonl", "--data differs"),
        ("dapo", "--reward last-number --instruction '' --no-dynamic-sampling", "--reward differs"),
        ("grpo", "", "the script differs"),
    ],
)
def test_changes_are_named_and_refused_unless_accepted(tmp_path, unbroken, script, flags, named):
    out = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(SystemExit, match=f"{named}.*--accept-changes"):
        tiny.train(script, out, f"{FLAGS} --steps 5 {flags}")
    assert tiny.outcome(out) == tiny.outcome(unbroken)
    assert tiny.train(script, out, f"{FLAGS} --steps 5 {flags} --accept-changes")[-1]["step"] == 5
    assert json.loads((out / "config.json").read_text())["earlier"][0]["settings"]["steps"] == 4


def test_two_runs_cannot_share_a_folder(tmp_path):
    first = common.Run(tiny.arguments("dapo", tmp_path))
    with pytest.raises(SystemExit, match="another run is using"):
        tiny.train("dapo", tmp_path)
    first.close()


def test_a_model_in_many_files_loads(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model.config.save_pretrained(tmp_path)
    assert len(tensor_files.save(model.named_parameters(), tmp_path, "model", file_bytes=4000)) > 3
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_run_folder_of_format_1_resumes(tmp_path, monkeypatch):
    """The folder is frozen: later versions must resume it, and reach the step 3 that its own version reached."""
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/fixtures/format_1", tmp_path / "fixture"))
    before = tiny.log("run")
    metrics = tiny.train("vapo", "run", Path("flags.txt").read_text() + " --steps 3")
    assert metrics[:-1] == before
    expected = json.loads(Path("step_3.json").read_text())
    assert {name: metrics[-1][name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
