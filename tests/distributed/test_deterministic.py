"""--deterministic is in force before anything loads and is recorded, and the doctor tells whether it holds."""

import io
import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stdout
from unittest import mock

import pytest
import torch

import common
import doctor
import evaluate
import replay
import replay_trials as trials
import tiny
from helpers import on_call
from plain_rlvr.distributed import machine
from plain_rlvr.model import model_files

pytestmark = [
    pytest.mark.usefixtures("in_files"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU"),
]


@pytest.fixture(autouse=True)
def restore_the_process():
    with mock.patch.dict(os.environ):
        yield
    torch.use_deterministic_algorithms(False)


def is_on_when_weights_load(work):
    torch.use_deterministic_algorithms(False)
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    seen = []

    def look():
        seen.append(torch.are_deterministic_algorithms_enabled() and "CUBLAS_WORKSPACE_CONFIG" in os.environ)

    with on_call(model_files, "map_weights", 1, look):
        work()
    return seen[0]


def test_it_is_set_first_and_recorded_and_changes_no_bit_on_a_cpu(tmp_path, capsys):
    plain, run = tmp_path / "plain", tmp_path / "run"
    os.environ["NCCL_ALGO"] = "Ring,Tree"
    assert not is_on_when_weights_load(lambda: tiny.train("ppo", plain))
    assert is_on_when_weights_load(lambda: tiny.train("ppo", run, "--deterministic"))
    assert "replaces NCCL_ALGO=Ring,Tree with Ring" in capsys.readouterr().err
    assert tiny.log(run, "digests") == tiny.log(plain, "digests")
    before, after = (json.loads((x / "config.json").read_text())["machine"]["variables"] for x in (plain, run))
    assert (before["NCCL_ALGO"], after["NCCL_ALGO"], after["VLLM_ALLREDUCE_USE_SYMM_MEM"]) == ("Ring,Tree", "Ring", "0")
    settings = evaluate.sampling_settings(
        evaluate.Args(model=str(run), out=tmp_path / "out", reward="reward.py", deterministic=True)
    )
    assert is_on_when_weights_load(lambda: evaluate.main(settings))


def test_on_a_gpu_a_replay_must_give_the_bits_of_a_deterministic_run_on_the_same_machine(tmp_path):
    def gpu(driver):
        return mock.patch.object(machine, "describe", lambda: {"cpu": "c", "gpu": "g", "driver": driver})

    with gpu("580"):
        for name in ("no-deterministic", "deterministic"):
            trials.train(tiny.ROOT / "grpo.py", tiny.words("grpo", tmp_path / name, f"--steps 1 --{name}"))
        assert is_on_when_weights_load(lambda: replay.main([str(tmp_path / "deterministic")]))
    with trials.wrapping(common.Model, "backward", lambda backward, own, loss: backward(own, loss * (1 + 1e-6)))():
        with gpu("580"):
            assert "should repeat bit for bit here" in trials.check(tmp_path / "deterministic")[1]
            assert "since a GPU needs --deterministic" in trials.check(tmp_path / "no-deterministic")[0]
        with gpu("590"):
            assert "since the run had another GPU, driver" in trials.check(tmp_path / "deterministic")[0]


def test_an_operation_without_a_deterministic_kernel_is_named(tmp_path):
    script = tiny.edited("grpo", ("policy.backward(loss)", "torch.zeros(2).put_(torch.arange(2), torch.ones(2))"))
    with pytest.raises(SystemExit, match="no deterministic kernel for put_; .*drop --deterministic"):
        common.launch(script.main, tiny.arguments("edited", tmp_path, "--deterministic"))


def in_this_process(folder, *words):
    """For `doctor._python`, where every new interpreter would take seconds."""
    words, error = [str(word) for word in words], ""
    with chdir(folder), mock.patch.object(sys, "argv", words), redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as stop:
            error = str(stop.code or "")
    return subprocess.CompletedProcess(words, int(bool(error)), printed.getvalue(), error)


@pytest.fixture
def short_jobs(monkeypatch):
    write_task = doctor._write_task
    monkeypatch.setattr(doctor, "_write_task", lambda folder, question: write_task(folder, question[-4:]))
    monkeypatch.setattr(doctor, "_python", in_this_process)


def test_the_doctor_trains_repeats_and_says_that_there_is_no_gpu(short_jobs, tmp_path, monkeypatch, capsys):
    quick = []
    monkeypatch.setattr(sys, "orig_argv", [sys.executable, doctor.__file__, "--out", str(tmp_path)])
    monkeypatch.setattr(subprocess, "call", lambda argv: quick.append(tiny.run(argv, fork=True)) or quick[0].returncode)
    with pytest.raises(SystemExit, match="some checks failed"):
        doctor.main(doctor.Args(out=tmp_path, parallel="ddp"))
    report = quick[0].stdout + capsys.readouterr().out
    assert report.count("FAIL") == 1 and "FAIL  GPU: none is visible\n      fix:" in report, report
    for line in ("all-reduce on the host", "step 2: log-probs agree", "step 2: checkpoint: written and read"):
        assert f"ok    {line}" in report
    for line in ("a second run: the same digests", "a resumed run: the same digests", "the reference: step 2"):
        assert f"ok    {line}" in report
    assert '"NCCL_PROTO": "Simple"' in report and "Traceback" not in quick[0].stderr and not os.listdir(tmp_path)


def test_the_doctor_tells_runs_that_part_and_a_wrong_gradient(short_jobs, tmp_path):
    factors = iter(torch.arange(2, 3, 1e-3).tolist())  # no two backward passes have the same
    fault = trials.wrapping(common.Model, "backward", lambda backward, own, loss: backward(own, loss * next(factors)))
    with fault(), ThreadPoolExecutor(1) as pool:
        _, second, resumed, reference = doctor._check_repeats(doctor.Args(parallel="ddp"), tmp_path, pool)
    assert second.fix and second.found == "the digests part at step 1, in the weights"
    assert resumed.fix and resumed.found == "the digests part at step 2, in the weights"
    assert reference.fix and "disagrees, first in: policy gradient 1" in reference.found
