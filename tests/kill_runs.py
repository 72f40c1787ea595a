"""Kill tiny runs with SIGKILL at random moments, and check that each ends exactly as an unbroken one does.

python tests/kill_runs.py KILLS [SEED]
"""

import contextlib
import gc
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import conftest  # noqa: F401 (the tests' environment)

sys.path[:0] = [str(Path(__file__).parent.parent), str(Path(__file__).parent.parent / "scripts")]

import psutil  # noqa: E402

import tiny  # noqa: E402
from plain_rlvr.storage import run_folder  # noqa: E402

FLAGS = "--steps 7 --save-every 2 --eval-every 3 --prompts-per-step 4 --minibatch-size 8 --keep-best"
ONE_RANK = [
    ("grpo", ""),
    ("dapo", ""),
    ("ppo", "--kl-coef 0.1 --kl-target 0.01 --epochs 2"),
    ("vapo", "--critic-warmup-steps 3"),
    ("vapo", "--critic-warmup-steps 3 --lora-rank 2"),
]
TWO_RANKS = [
    ("dapo", "--nproc 2"),
    ("grpo", "--nproc 2 --parallel fsdp"),
    ("vapo", "--nproc 2 --critic-ranks 1 --critic-warmup-steps 3"),
]


def _quietly_train(script, out, flags):
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        tiny.train(script, out, flags)


def _train_in_fork(script, out, flags):
    gc.freeze()  # the parent's garbage has open files, and closing one here would move its offset there too
    _quietly_train(script, out, flags)


def attempt(script, out, flags, seconds=None):
    """Run for so many seconds after taking the folder's lock, or to the end. Return the seconds, or None if killed."""
    (out / "lock").unlink(missing_ok=True)
    if "--nproc" in flags:
        process = subprocess.Popen(tiny.command(script, out, flags), stdout=subprocess.DEVNULL)
        status = process.poll
    else:  # a fork has torch imported already, which saves most of the time
        process = multiprocessing.get_context("fork").Process(target=_train_in_fork, args=(script, out, flags))
        process.start()
        status = lambda: process.exitcode  # noqa: E731
    while status() is None and not (out / "lock").exists():
        time.sleep(0.002)
    began = time.time()
    while status() is None and (seconds is None or time.time() - began < seconds):
        time.sleep(0.002)
    if status() is not None:
        assert status() == 0, f"{script} {flags} failed"
        return time.time() - began
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert_all_end(children)
    while status() is None:
        time.sleep(0.002)
    return None


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.time() + 20
    while any(map(is_alive, processes)):
        assert time.time() < deadline, "a process outlived its run"
        time.sleep(0.05)


def kill_and_compare(script, flags, kills, folder, rng):
    """Kill runs so many times in all. A run is started again until it finishes, and is then compared."""
    flags = f"{FLAGS} {flags}"
    if "--nproc" in flags:
        seconds = attempt(script, folder / "unbroken", flags)
    else:  # in this process, so that its forks need not repeat the imports that a run makes late
        _quietly_train(script, folder / "unbroken", flags)
        seconds = time.time() - (folder / "unbroken/lock").stat().st_mtime
    while kills:
        out = Path(tempfile.mkdtemp(dir=folder))
        moments = []
        while kills and attempt(script, out, flags, (share := rng.uniform(0, 0.9)) * seconds) is None:
            kills -= 1
            steps = [row["step"] for row in run_folder.read_log(out / "metrics.jsonl")]
            moments.append(f"{share:.0%} of a run's time, with {f'step {steps[-1]}' if steps else 'nothing'} logged")
            print(f"{script} {flags}: killed at {moments[-1]}", flush=True)
        if not kills:
            attempt(script, out, flags)
        assert tiny.outcome(out) == tiny.outcome(folder / "unbroken"), f"{script} {flags} changed by kills at {moments}"


if __name__ == "__main__":
    total, rng = int(sys.argv[1]), random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)
    on_two = total // 25
    plan = [(*job, -(-(total - 3 * on_two) // 5)) for job in ONE_RANK] + [(*job, on_two) for job in TWO_RANKS if on_two]
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(tiny.write_task(Path(temporary))):
        for index, (script, flags, kills) in enumerate(plan):
            kill_and_compare(script, flags, kills, Path(temporary, str(index)), rng)
            print(f"{script} {flags}: killed {kills} times, and the same bit for bit", flush=True)
