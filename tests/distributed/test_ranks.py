"""Several gloo ranks give what one rank gives, under DDP, FSDP2 and split placement."""

import contextlib
import functools
import math
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers

import export
import on_ranks
import tiny

pytestmark = pytest.mark.usefixtures("in_files")

OUTAGE = tiny.ROOT / "tests/fixtures/faults/rewards/outage.py"
LAYOUTS = {
    "2 DDP ranks": (2, "--parallel ddp"),
    "3 DDP ranks": (3, "--parallel ddp"),
    "FSDP2": (2, "--parallel fsdp --offload True"),
    "split": (2, "--parallel ddp --critic-ranks 1"),
    "split FSDP2": (3, "--parallel fsdp --critic-ranks 1 --activation-checkpointing True"),
}
EVERY_TERM = {
    "grpo": "--entropy-coef 0.01 --tis-cap 2",
    "dapo": "--entropy-coef 0.01",
    "ppo": "--entropy-coef 0.01 --kl-coef 0.1 --kl-target 0.01",
    "vapo": "--alpha 0.5",
}
JOBS = {  # loss weights are fixed before the ranks divide the work, so one mode for each script is enough
    script: (script, f"{EVERY_TERM[script]} --loss-agg {mode} --minibatch-size 6 --steps 1")
    for script, mode in zip(tiny.SCRIPTS, tiny.MODES, strict=True)
} | {
    "lora": ("vapo", "--lora-rank 3 --kl-coef 0.1 --eval-every 2 --critic-warmup-steps 1"),
    "idle-ranks": ("vapo", "--prompts-per-step 1 --group-size 1 --steps 2"),
    "deferred": ("grpo", "--kl-coef 0 --entropy-coef 0.1 --group-size 2 --prompts-per-step 6 --steps 1"),
    "legacy": ("dapo", "--legacy-accumulation --overlong-filter --prompts-per-step 5 --steps 1"),
    "stock-pass": ("ppo", "--model sliding --prompts-per-step 1 --group-size 3 --steps 1"),
    "turns-and-budget": ("vapo", f"{tiny.GAME} --rollout-budget 5 --tis-cap 2 --steps 3 --eval-every 3"),
}
RESUMED = {
    "dapo": "--lora-rank 2 --rollout-budget 4",
    "vapo": "--critic-warmup-steps 2 --kl-coef 0.1 --kl-target 0.01 --group-size 2",
}


def fits(layout, script, job=""):
    if layout == "3 DDP ranks" and job.endswith(("whole", "resumed", "derived", "too-hard")):
        return False  # a third DDP rank makes the shares uneven, but saves, loads and stops as the second does
    if job in tiny.SCRIPTS and layout in ("2 DDP ranks", "split FSDP2"):
        return False  # these four run under DDP on three ranks, and under FSDP2 and split placement each by itself
    return "split" not in layout or script in ("ppo", "vapo")


@pytest.fixture(scope="module")
def runs(files, tmp_path_factory):
    """A layout's folder of finished jobs. One rank packs whole groups, and several get a budget that cuts them."""
    tiny.write_model(files / "sliding", "mistral", sliding_window=4)

    @functools.cache
    def folder_of(layout):
        folder = tmp_path_factory.mktemp("ranks")
        if layout is None:
            for name, (script, flags) in JOBS.items():
                on_ranks.run_job(script, folder / name, flags)
            tiny.train("vapo", folder / "begun", "--steps 1")
            tiny.train("vapo", folder / "stayed", "--steps 3")
            return folder
        ranks, placement = LAYOUTS[layout]
        jobs = [(script, name, f"{flags} --micro-batch-tokens 32") for name, (script, flags) in JOBS.items()]
        for script, flags in RESUMED.items():
            jobs += [(script, f"{script}-whole", f"{flags} --steps 3")]
            jobs += [(script, f"{script}-resumed", f"{flags} --steps {steps}") for steps in (1, 3)]
        shutil.copytree(folder_of(None) / "begun", folder / "begun")
        jobs += [("vapo", "begun", "--steps 2")]
        if layout == "FSDP2":  # with large groups, the reward's 64 good calls are soon used up
            jobs += [("grpo", "outage", f"--reward {OUTAGE} --group-size 16 --steps 30 --save-every 0")]
        jobs += [("vapo", "derived", f"--model {folder}/lora --critic-model {folder}/lora --steps 1")]
        jobs += [("dapo", "too-hard", "--reward last-number --instruction '' --max-rounds 1")]
        jobs = [
            (script, folder / job, f"{flags} {placement}") for script, job, flags in jobs if fits(layout, script, job)
        ]
        if layout == "split":
            jobs += [("ppo", folder / "trace", placement, 1.0)]
        on_ranks.launch(ranks, jobs, folder, fork=True)
        return folder

    return folder_of


@pytest.mark.parametrize(("layout", "job"), [(x, job) for x in LAYOUTS for job in JOBS if fits(x, JOBS[job][0], job)])
def test_same_samples_gradients_and_metrics_as_one_rank(runs, layout, job):
    alone, together = runs(None) / job, runs(layout) / job
    expected, last_rank = on_ranks.result(alone), LAYOUTS[layout][0] - 1
    assert "exit" not in expected and any(gradient.any() for gradient in expected["policy"])
    for rank in range(last_rank + 1):
        found = on_ranks.result(together, rank)
        assert found["ids"] == expected["ids"]
        for model in ("policy", "critic"):
            if "split" in layout and (model == "critic") != (rank == last_rank):
                assert not found[model]
                continue
            for got, wanted in zip(found[model], expected[model], strict=True):
                torch.testing.assert_close(got, wanted, rtol=0, atol=1e-6 + 1e-4 * wanted.abs().max())
    for got, wanted in zip(tiny.untimed(tiny.log(together)), tiny.untimed(tiny.log(alone)), strict=True):
        got, wanted = ({name: math.nan if x is None else x for name, x in row.items()} for row in (got, wanted))
        assert got == pytest.approx(wanted, rel=1e-3, abs=1e-4, nan_ok=True)
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(out / "model").state_dict() for out in (alone, together)
    ]
    torch.testing.assert_close(*models, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("layout", "job"), [(x, job) for x in LAYOUTS for job in RESUMED if fits(x, job, "resumed")])
def test_resuming_is_exact(runs, layout, job):
    assert tiny.outcome(runs(layout) / f"{job}-resumed") == tiny.outcome(runs(layout) / f"{job}-whole")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_moves_from_one_rank_to_several_and_back(runs, tmp_path, layout):
    moved = shutil.copytree(runs(layout) / "begun", tmp_path / "moved")
    tiny.train("vapo", moved, "--steps 3 --parallel auto --critic-ranks 0")
    states = [tiny.tensors(out / "checkpoints/step_3") for out in (moved, runs(None) / "stayed")]
    torch.testing.assert_close(*states, rtol=0, atol=1e-4)


def test_ddp_reduces_once_per_update(runs):
    found = on_ranks.result(runs("2 DDP ranks") / "stock-pass")
    assert found["reductions"] == len(found["policy"] + found["critic"]) < len(found["trace"])


def test_all_ranks_stop_when_no_group_is_usable(runs):
    first, second = (on_ranks.result(runs("FSDP2") / "too-hard", rank)["exit"] for rank in range(2))
    assert "too hard" in first and second == "1"


def test_all_ranks_save_when_the_reward_fails(runs):
    out = runs("FSDP2") / "outage"
    assert "judge is down" in on_ranks.result(out)["exit"]
    assert os.listdir(out / "checkpoints") == [f"step_{tiny.log(out)[-1]['step']}"]


@pytest.mark.parametrize("job", ["lora", "turns-and-budget"])
def test_a_checkpoint_of_several_fsdp2_ranks_exports_in_one_process(runs, tmp_path, job):
    run = shutil.copytree(runs("FSDP2") / job, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    export.main(str(run), tmp_path / "out")
    torch.testing.assert_close(tiny.tensors(tmp_path / "out"), tiny.tensors(runs("FSDP2") / job / "model"))


@pytest.mark.parametrize("layout", ["FSDP2", "split"])
def test_several_ranks_begin_from_a_run(runs, tmp_path, layout):
    base = runs(layout) / "lora"
    on_ranks.run_job("vapo", tmp_path / "alone", f"--model {base} --critic-model {base} --steps 1")
    for model, rank in {"policy": 0, "critic": 1}.items():
        expected = on_ranks.result(tmp_path / "alone")[model]
        torch.testing.assert_close(on_ranks.result(runs(layout) / "derived", rank)[model], expected, rtol=0, atol=1e-4)


def test_under_split_placement_the_two_updates_overlap(runs):
    actor, critic = (on_ranks.result(runs("split") / "trace", rank)["trace"] for rank in (0, 1))
    assert [event[:2] for event in actor + critic] == [("policy", 1), ("policy", 2), ("critic", 1), ("critic", 2)]
    for (*_, actor_began, actor_ended), (*_, critic_began, critic_ended) in zip(actor, critic, strict=True):
        assert max(actor_began, critic_began) < min(actor_ended, critic_ended)


def test_a_failing_rank_ends_the_job_with_its_error(tmp_path):
    failing = "        # 2. Rewards and advantages.\n"
    source = (tiny.ROOT / "grpo.py").read_text().replace(failing, "        1 / (1 - torch.distributed.get_rank())\n")
    (tmp_path / "failing.py").write_text(source)
    python, _, *flags = tiny.command("grpo", tmp_path / "run", "--nproc 2")
    variables = os.environ | {"PYTHONPATH": str(tiny.ROOT)}
    done = tiny.run([python, tmp_path / "failing.py", *flags], fork=True, env=variables)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr and done.stderr.count("Traceback") == 1


THREADS_AT_EXIT = """
import atexit, os

def count_threads():
    print(len(os.listdir("/proc/self/task")))

atexit.register(count_threads)  # registered first, so it runs last
import common
from plain_rlvr.distributed.ranks import Ranks
Ranks(critic_ranks=0, seconds=60, needs_group=True)
count_threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_group_of_all_ranks_ends_before_python_shuts_down():
    """A run ends with a collective of this group. If its worker lags into the shutdown, a finished run aborts."""
    done = tiny.run([sys.executable, "-c", THREADS_AT_EXIT], cwd=tiny.ROOT, check=True)
    running, at_exit = map(int, done.stdout.split())
    assert at_exit < running


def test_ranks_join_a_job_that_torchrun_has_set_up(tmp_path):
    """The test stands in for torchrun's agent, whose own store would listen on every interface.

    The ranks are new interpreters and not forks, so this also shows that a finished job shuts down cleanly.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        job = os.environ | job | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        command = tiny.command("vapo", tmp_path, "--critic-ranks 1")
        ranks = [subprocess.Popen(command, env=job | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
        assert store.num_keys() > 0
    assert {"policy/loss", "critic/loss"} <= tiny.log(tmp_path)[-1].keys()
