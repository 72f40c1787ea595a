"""What people do to a copy of a script: new loss terms, new flags, early stops and steps without sampling."""

import math
from unittest import mock

import pytest
import torch

import common
import tiny

pytestmark = pytest.mark.usefixtures("in_files")

PAIRS = "--prompts-per-step 6 --group-size 2 --steps 1"  # groups of two, so that many have no advantage
FLAGS = {"grpo": f"{PAIRS} --kl-coef 0", "dapo": f"{PAIRS} --no-dynamic-sampling --overlong-factor 0 --overlong-filter"}


def gradient_and_responses_run(script, out, flags):
    with (
        tiny.recording() as record,
        mock.patch.object(common.Model, "logprobs", autospec=True, side_effect=common.Model.logprobs) as forward,
    ):
        tiny.train(script, out, flags)
    return torch.cat(record["policy"]), sum(len(call.args[1].lengths) for call in forward.call_args_list)


@pytest.mark.parametrize("minibatch", [12, 2])  # with 2, some updates run no response at all
@pytest.mark.parametrize("script", FLAGS)
def test_skipping_zero_advantages_saves_work_and_keeps_the_gradient(tmp_path, script, minibatch):
    flags = f"{FLAGS[script]} --minibatch-size {minibatch}"
    expected, all_run = gradient_and_responses_run(script, tmp_path / "all", flags)
    found, fewer_run = gradient_and_responses_run(script, tmp_path / "fewer", f"{flags} --skip-zero-advantages")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert expected.any() and 0 < fewer_run < all_run == 12


@pytest.mark.parametrize(("script", "term"), [("grpo", "kl"), ("grpo", "entropy"), ("dapo", "entropy")])
def test_skipping_is_refused_with_a_term_that_it_would_cut(tmp_path, script, term):
    with pytest.raises(SystemExit, match=f"--skip-zero-advantages needs --{term}-coef 0"):
        tiny.train(script, tmp_path, f"{FLAGS[script]} --skip-zero-advantages --{term}-coef 0.1")


def with_flags(*fields):
    marker = "    preset: Literal"
    return tiny.edited(
        "grpo",
        (marker, "".join(f"    {field}\n" for field in fields) + marker),
        ("import functools\n", "import dataclasses, functools, pathlib\n"),
    )


def test_new_flags_may_be_negative(tmp_path):
    with_flags("shift: float = 0.0", "layer: int = -1")
    assert len(tiny.train("edited", tmp_path, "--shift -0.5 --steps 1")) == 1


def test_a_run_resumes_after_flags_of_any_type_were_added(tmp_path):
    with_flags()
    tiny.train("edited", tmp_path, "--steps 1")
    with_flags(
        "betas: tuple[float, float] = (0.9, 0.99)",
        "notes: pathlib.Path = pathlib.Path('notes.txt')",
        "tags: list[str] = dataclasses.field(default_factory=list)",
    )
    with pytest.raises(SystemExit, match=r"--betas was \[0.9, 0.99\], now \[0.9, 0.5\]"):
        tiny.train("edited", tmp_path, "--betas 0.9 0.5")
    assert len(tiny.train("edited", tmp_path)) == 2


@pytest.mark.parametrize("offload", [False, True])
def test_stopping_while_the_sampler_is_awake_saves_the_last_step(tmp_path, offload):
    rollout = "            groups = sampler.rollout(args.prompts_per_step)\n"
    tiny.edited("ppo", (rollout, f"{rollout}            if step == 2: run.stop('Enough.')\n"))
    with pytest.raises(SystemExit, match="Enough. Step 1 is saved"):
        tiny.train("edited", tmp_path / "stopped", f"{tiny.CRITIC_FLAGS} --offload {offload}")
    tiny.train("ppo", tmp_path / "whole", "--steps 1")
    assert tiny.outcome(tmp_path / "stopped") == tiny.outcome(tmp_path / "whole")


def test_a_step_may_train_on_an_earlier_batch_or_on_nothing(tmp_path):
    run = common.Run(tiny.arguments("grpo", tmp_path, "--steps 4"))
    sampler, policy = common.Sampler(run), common.load_policy(run, torch.optim.AdamW)
    for step in run.steps(sampler):
        if step in (1, 3):
            with sampler.awake():
                batch = common.Batch(sampler.rollout(2 if step == 1 else 0))
        assert math.isnan(run.mean("train/accuracy")) == (step > 1)
        for micro in common.micro_batches(policy, batch, torch.arange(len(batch))):
            logprobs = policy.logprobs(micro)[0]
            policy.backward(logprobs.sum())
            run.log("sampler/logprob_gap", (logprobs - micro.select(batch.sampler_logprobs)).abs())
        policy.optimizer.step()
        run.end_step(sampler, batch)
    metrics = tiny.log(tmp_path)
    assert [row["time/sample"] > 0 for row in metrics] == [True, False, True, False]
    assert metrics[1]["sampler/logprob_gap"] > 0.005  # the old batch is off-policy, which is no fault of the sampler


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("--preset demo --prompts-per-step 5", 40),
        ("--preset demo --prompts-per-step 2", 16),
        ("--preset demo --prompts-per-step 8", 32),
        ("--preset gpu --prompts-per-step 30", 60),
        ("--preset gpu --prompts-per-step 101 --group-size 2", 101),
        ("--prompts-per-step 100", 400),
    ],
)
def test_a_default_minibatch_size_follows_the_batch(flags, size):
    import dapo

    assert common.parse_args(dapo.Args, dapo.PRESETS, flags.split()).minibatch_size == size
