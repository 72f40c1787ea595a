"""A run survives kills, signals, full disks and damage, and refuses to become another run."""

import errno
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import transformers

import common
import dapo
import forked
import kill_runs
import tiny
from helpers import on_call
from plain_rlvr.storage import atomic, run_folder, tensor_files

pytestmark = pytest.mark.usefixtures("in_files")

OUTAGE = tiny.ROOT / "tests/fixtures/faults/rewards/outage.py"
FLAGS = "--steps 4 --save-every 1 --eval-every 2 --minibatch-size 6"


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(files)
        tiny.train("dapo", out, FLAGS)
    return out


@pytest.mark.parametrize(("script", "flags"), kill_runs.ONE_RANK)
def test_kills_at_random_moments_change_nothing(tmp_path, script, flags):
    kill_runs.kill_and_compare(script, flags, 1, tmp_path, random.Random(script + flags))


@pytest.mark.parametrize(("script", "flags"), kill_runs.ONE_RANK)
def test_a_larger_steps_extends_a_run_exactly_at_an_epochs_end_and_within_one(tmp_path, script, flags):
    for out, steps in [("whole", 6), ("extended", 2), ("extended", 3), ("extended", 6)]:
        tiny.train(script, tmp_path / out, f"{flags} --steps {steps}")
    assert tiny.outcome(tmp_path / "extended") == tiny.outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("number", "owner", "name", "call", "saved"),
    [
        (signal.SIGTERM, common.Sampler, "evaluation_sets", 1, 0),
        (signal.SIGINT, common.Sampler, "rollout", 1, 0),
        (signal.SIGTERM, common.Model, "zero_grad", 5, 3),  # between the two updates of step 3
        (signal.SIGINT, common.Model, "zero_grad", 5, 3),
        (signal.SIGTERM, common.Sampler, "evaluation_sets", 2, 2),
    ],
)
def test_a_signal_saves_what_is_consistent(tmp_path, unbroken, number, owner, name, call, saved):
    with on_call(owner, name, call, lambda: os.kill(os.getpid(), number)), pytest.raises(SystemExit, match="Interr"):
        tiny.train("dapo", tmp_path, f"{FLAGS} --save-every 0")
    assert os.listdir(tmp_path / "checkpoints") == [f"step_{saved}"]
    tiny.train("dapo", tmp_path, FLAGS)
    assert tiny.outcome(tmp_path) == tiny.outcome(unbroken)


UNDER_NOHUP = f"""
import runpy, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # all that nohup does when the output is a pipe
sys.path.insert(0, {str(tiny.ROOT)!r})
runpy.run_module("vapo", run_name="__main__", alter_sys=True)
"""


def test_two_ranks_outlive_their_reader_and_a_hang_up_under_nohup_and_save_on_sigterm(tmp_path):
    out, pipe, errors = tmp_path / "run", tmp_path / "pipe", tmp_path / "errors"
    (tmp_path / "start.py").write_text(UNDER_NOHUP)
    os.mkfifo(pipe)
    words = tiny.words("vapo", out, "--nproc 2 --steps 9999 --save-every 0")
    job = forked.Process([sys.executable, tmp_path / "start.py", *words], stdout=pipe, stderr=errors)

    def wait_for_steps(count):
        wanted = len(run_folder.read_log(out / "metrics.jsonl")) + count
        while len(run_folder.read_log(out / "metrics.jsonl")) < wanted:
            assert job.poll() is None, errors.read_text()
            time.sleep(0.1)

    with pipe.open():
        wait_for_steps(1)
    os.kill(job.pid, signal.SIGHUP)
    wait_for_steps(5)
    children = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    assert job.wait() and errors.read_text().count("Interrupted") == 1 and "Traceback" not in errors.read_text()
    assert os.listdir(out / "checkpoints") == [f"step_{tiny.log(out)[-1]['step']}"]
    assert len(children) >= 4
    kill_runs.assert_all_end(children)


@pytest.mark.parametrize(
    ("call", "folder"), [(4, "rollouts/step_2/evaluation"), (6, "rollouts/step_3"), (7, "checkpoints/step_3")]
)
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, unbroken, call, folder):
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with on_call(tensor_files, "save_file", call, full), pytest.raises(SystemExit, match=f"{folder}: No space"):
        tiny.train("dapo", tmp_path, f"{FLAGS} --keep-checkpoints 1")
    saved = ["step_1", "step_2"] if "evaluation" in folder else ["step_2"]  # saving after a failure prunes nothing
    assert sorted(os.listdir(tmp_path / "checkpoints")) == saved
    tiny.train("dapo", tmp_path, f"{FLAGS} --keep-checkpoints 1")
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step_3", "step_4"]
    assert tiny.outcome(tmp_path) == tiny.outcome(unbroken)


def test_a_disk_that_fills_at_the_tokenizer_leaves_no_partial_model(tmp_path):
    with (
        mock.patch.object(shutil, "copyfile", side_effect=OSError(errno.ENOSPC, "No space left on device")),
        pytest.raises(SystemExit, match="cannot write .*model: No space left"),
    ):
        tiny.train("grpo", tmp_path, "--steps 1")
    assert not list(tmp_path.glob(".*")) and os.listdir(tmp_path / "checkpoints") == ["step_1"]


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


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: flip_a_bit(model / "model.safetensors"), "--model was"),
        (lambda model: (model / "chat_template.jinja").write_text(tiny.DIALOGUE_TEMPLATE), "its chat template"),
        (lambda model: (model / "generation_config.json").write_text('{"eos_token_id": 9}'), "its stop ids"),
    ],
)
def test_a_base_model_whose_files_have_changed_is_refused(tmp_path, unbroken, change, named):
    out, model = shutil.copytree(unbroken, tmp_path / "run"), shutil.copytree("model", tmp_path / "model")
    common.Run(tiny.arguments("dapo", out, f"{FLAGS} --steps 5 --model {model}")).close()  # it may move
    change(model)
    with pytest.raises(SystemExit, match=named):
        tiny.train("dapo", out, f"{FLAGS} --steps 5 --model {model}")


def test_a_finished_run_without_its_checkpoints_is_not_trained_again(tmp_path, unbroken):
    out = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(SystemExit) as stop:
        tiny.train("dapo", out, FLAGS)
    with pytest.raises(SystemExit, match="model of step 4 but no checkpoint"):
        tiny.train("dapo", out, f"{FLAGS} --steps 5")
    assert stop.value.code == 0 and tiny.log(out) == tiny.log(unbroken)
    torch.testing.assert_close(tiny.tensors(out / "model"), tiny.tensors(unbroken / "model"), rtol=0, atol=0)


def test_a_lone_adapter_and_a_finished_runs_record_are_not_replaced(tmp_path):
    tiny.train("grpo", tmp_path, "--lora-rank 2")
    record = (tmp_path / "config.json").read_text()
    with pytest.raises(SystemExit):
        tiny.train("grpo", tmp_path, "--lora-rank 2 --steps 1")
    for name in ("model", "checkpoints"):
        shutil.rmtree(tmp_path / name)
    with pytest.raises(SystemExit, match="checkpoint"):
        tiny.train("grpo", tmp_path, "--lora-rank 2 --steps 3")
    assert (tmp_path / "config.json").read_text() == record and len(tiny.log(tmp_path)) == 2


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "manifest.json"])
def test_a_truncated_model_is_exported_again(tmp_path, unbroken, file):
    out = shutil.copytree(unbroken, tmp_path / "run")
    os.truncate(out / "model" / file, 20)
    tiny.train("dapo", out, FLAGS)
    assert tiny.outcome(out) == tiny.outcome(unbroken) and not atomic.find_damage(out / "model")


def test_a_bad_line_in_a_log_costs_no_other_line(tmp_path, capsys, unbroken):
    out = shutil.copytree(unbroken, tmp_path / "run")
    lines = (out / "metrics.jsonl").read_text().splitlines(keepends=True)
    lines[1:1] = ["oops\n", "[]\n", '{"step": 91}\n']
    (out / "metrics.jsonl").write_text("".join(lines))
    dapo.main(tiny.arguments("dapo", out, f"{FLAGS} --steps 5 --plot"))
    assert (out / "metrics.jsonl").read_text().startswith("".join(lines)) and "line 2 of" in capsys.readouterr().err
    assert [row["step"] for row in run_folder.read_log(out / "metrics.jsonl")] == [0, 91, 1, 2, 3, 4, 5]


def test_a_reward_outage_saves_the_last_finished_step(tmp_path):
    with pytest.raises(SystemExit, match="judge is down"):
        tiny.train("grpo", tmp_path, f"--reward {OUTAGE} --steps 9 --save-every 0 --offload True")
    assert os.listdir(tmp_path / "checkpoints") == ["step_5"] and tiny.log(tmp_path)[-1]["step"] == 5


@pytest.mark.parametrize(("call", "saved"), [(5, ["step_2"]), (6, [])], ids=["before an update", "after one"])
def test_a_crash_saves_only_weights_that_belong_to_a_step(tmp_path, unbroken, call, saved):
    with on_call(common.Model, "clip_grad_norm", call, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        tiny.train("dapo", tmp_path, f"{FLAGS} --save-every 0")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == saved
    tiny.train("dapo", tmp_path, FLAGS)
    assert tiny.outcome(tmp_path) == tiny.outcome(unbroken)


@pytest.mark.parametrize("rate", [float("inf"), 1e12], ids=["weights", "outputs"])
def test_a_diverged_run_keeps_its_checkpoints_and_exports_nothing(tmp_path, rate):
    set_lr, rates = common.Model.set_lr, iter([1e-3, 1e-3, rate])
    with (
        mock.patch.object(common.Model, "set_lr", lambda model, _: set_lr(model, next(rates))),
        pytest.raises(SystemExit, match="not finite after step 3"),
    ):
        tiny.train("grpo", tmp_path, "--steps 3 --save-every 1")
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step_1", "step_2"] and not (tmp_path / "model").exists()


def test_steps_whose_gradients_are_not_finite_prune_nothing(tmp_path):
    backward, factors = common.Model.backward, iter([1, 1] + [float("nan")] * 5)
    with (
        mock.patch.object(common.Model, "backward", lambda model, loss: backward(model, loss * next(factors))),
        pytest.raises(SystemExit, match="5 updates in a row"),
    ):
        tiny.train("grpo", tmp_path, "--steps 9 --save-every 1")
    assert {"step_1", "step_2"} <= set(os.listdir(tmp_path / "checkpoints"))


def test_sigterm_does_not_wait_for_scoring(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import itertools, os, time\ncalls, TIMEOUT = itertools.count(), 1e6\n"
        "def score(response, answer):\n"
        "    if next(calls) == 12: os.kill(os.getppid(), 15); time.sleep(1e5)\n"
        "    return 0"
    )
    with pytest.raises(SystemExit, match="Interrupted. Step 1 is saved"):
        tiny.train("grpo", tmp_path / "run", f"--reward {tmp_path}/slow.py")


def test_two_runs_cannot_share_a_folder(tmp_path):
    first = common.Run(tiny.arguments("dapo", tmp_path))
    with pytest.raises(SystemExit, match="another run is using"):
        tiny.train("dapo", tmp_path)
    first.close()


@pytest.mark.parametrize(
    ("owner", "name", "call", "is_replaced"),
    [
        (common.Sampler, "rollout", 2, False),
        (common.Sampler, "rollout", 2, True),
        (tensor_files, "save_file", 1, False),
        (shutil, "copyfile", 1, True),  # of the tokenizer
    ],
)
def test_a_run_whose_folder_is_taken_away_writes_no_more(tmp_path, unbroken, owner, name, call, is_replaced):
    out = tmp_path / "run"

    def take_away():
        out.rename(tmp_path / "moved")
        if is_replaced:
            shutil.copytree(unbroken, out)

    with on_call(owner, name, call, take_away), pytest.raises(SystemExit, match="lost its lock"):
        tiny.train("grpo", out, "--save-every 1")
    if is_replaced:
        assert tiny.outcome(out) == tiny.outcome(unbroken)
        assert sorted(os.listdir(out / "checkpoints")) == ["step_3", "step_4"]
    else:
        assert not out.exists()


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
