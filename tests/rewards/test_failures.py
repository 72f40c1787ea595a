"""A failure never becomes an ordinary number: not a reward's, a tool's or a stale sampler's."""

import os
from unittest import mock

import pytest
import torch
import transformers

import common
import helpers
import reference
import tiny
from plain_rlvr.rollout.backlog import Backlog
from score import Pool

pytestmark = pytest.mark.usefixtures("in_files")

BUDGET = "--rollout-budget 4 --tis-cap 2 --kl-coef 0"
ROLLOUT = "            groups = sampler.rollout(args.prompts_per_step)\n"


def reward(tmp_path, source):
    (tmp_path / "own.py").write_text(source)
    return f"--reward {tmp_path}/own.py"


@pytest.mark.parametrize(("wrong", "lowest"), [(-1, -1), (0.5, 0)])
def test_a_failed_response_gets_the_lowest_score_in_training_and_0_in_evaluation(tmp_path, wrong, lowest):
    source = f"""def score(response, answer):
    assert len(response) % 4
    return {{"score": 1 if len(response) % 2 else {wrong}, "correct": len(response) % 2}}"""
    setup = common.Setup(tiny.arguments("grpo", tmp_path, f"{reward(tmp_path, source)} --eval-every 1"))
    sampler, _ = common.Sampler(setup), common.load_policy(setup, None)
    with sampler.awake():
        trained, evaluated = sampler.rollout(6), next(sampler.evaluation_sets())[1]
    for groups, of_a_failure in [(trained, lowest), (evaluated, 0)]:
        batch = common.Batch(groups)
        remainders = [len(sampler.record(x)["response"]) % 4 for x in batch.responses]
        assert 0 in remainders and batch.scores.tolist() == [[of_a_failure, 1, wrong, 1][x] for x in remainders]
        assert batch.correct.tolist() == [x % 2 for x in remainders]
        for metrics in (common.evaluation_metrics(groups), reference.evaluation_metrics(groups)):
            assert metrics["failed"] == pytest.approx(remainders.count(0) / len(batch))


@pytest.mark.parametrize("bad_answers", [["2"], ["2", "23"]])
@pytest.mark.parametrize("prompts_per_step", [1, 3, 6])
def test_the_reward_is_judged_on_a_step_and_not_on_a_call(tmp_path, bad_answers, prompts_per_step):
    tiny.edited("grpo", (ROLLOUT, "            groups = [sampler.rollout([x])[0] for x in sampler.problems[:3]]\n"))
    flags = reward(tmp_path, f"def score(response, answer):\n    assert answer not in {bad_answers}\n    return 1")
    flags += f" --prompts-per-step {prompts_per_step} --steps 1"
    if len(bad_answers) == 1:
        assert tiny.train("edited", tmp_path / "run", flags)[0]["verifier/error"] == pytest.approx(1 / 3)
    else:
        with pytest.raises(SystemExit, match="failed on 8 of 12 responses"):
            tiny.train("edited", tmp_path / "run", flags)


@pytest.mark.parametrize("function", ["score", "reply"])
def test_waiting_groups_that_an_outage_hit_are_tried_again(tmp_path, function):
    """The outage lasts for the first step, and spares the groups that this step trains on."""
    flags = f"{BUDGET} {tiny.DIALOGUE} --lr 0 --rollout-budget 24"
    tiny.edited("grpo", (ROLLOUT, "            groups = sampler.rollout(3 if step == 1 else 1)\n"))
    source = f"""{tiny.DIALOGUE_REWARD}
import functools, os

@functools.wraps({function})
def {function}(*args, working={function}, **kwargs):
    assert not os.path.exists({str(tmp_path / "outage")!r})
    return working(*args, **kwargs)
"""
    flags += f" {reward(tmp_path, source)}"
    take = Backlog.take

    def take_and_sample_more(backlog, count, draw, sample):
        groups = take(backlog, count, draw, sample)
        if count == 3:
            if has_outage:
                (tmp_path / "outage").touch()
            backlog.groups += draw(2)
            sample(backlog.groups)
            assert any(x.has_failed for group in backlog.groups for x in group) == has_outage
            (tmp_path / "outage").unlink(missing_ok=True)
        return groups

    found = []
    for has_outage in (False, True):
        with mock.patch.object(Backlog, "take", take_and_sample_more), tiny.recording() as record:
            for steps in (1, 3):
                tiny.train("edited", tmp_path / str(has_outage), f"{flags} --steps {steps}")
        found.append({x.seed: (x.ids.tolist(), x.result) for batch in record["batches"] for x in batch.responses})
    assert found[0] == found[1] and len(found[0]) == 20


@pytest.mark.parametrize("most", [None, 1])
def test_groups_that_wait_are_reported_and_can_be_dropped(tmp_path, capsys, most):
    """The demand falls from 12 groups to 1, so those sampled ahead in the second step wait."""
    tiny.edited("grpo", (ROLLOUT, "            groups = sampler.rollout(12 if step == 1 else 1)\n"))
    flags = f"{BUDGET} --rollout-budget 10 --max-staleness {most}"
    tiny.train("edited", tmp_path, f"{flags} --steps 3")
    metrics = tiny.train("edited", tmp_path, f"{flags} --steps 6")
    ages, dropped = ([row[f"rollout/{name}"] for row in metrics] for name in ("max_age", "dropped_groups"))
    assert (ages, dropped) == (
        ([0, 0, 1, 2, 3, 4], [0] * 6) if most is None else ([0, 0, 1, 0, 0, 0], [0, 0, 0, 10, 0, 0])
    )
    assert capsys.readouterr().err.count("--max-staleness") == (most is None)


def test_stale_weights_stop_a_script_that_logs_no_gap_before_it_updates(tmp_path):
    tiny.edited("grpo", ('        run.log("sampler/logprob_gap", (old - sampled).abs(), where=on_policy)\n', ""))
    stale = dict(transformers.AutoModelForCausalLM.from_pretrained("model").state_dict())
    with (
        mock.patch.object(common.Model, "merged_weights", lambda *_: stale.items()),
        tiny.recording() as record,
        pytest.raises(SystemExit, match="its weights are probably stale"),
    ):
        tiny.train("edited", tmp_path, "--lr 3e-2")
    assert len(record["policy"]) == 1 and (tmp_path / "checkpoints/step_1").is_dir()


def test_parameter_groups_keep_the_ratio_of_their_learning_rates(tmp_path):
    def make_optimizer(weights):
        return torch.optim.SGD([{"params": [weights[n]], "lr": lr} for n, lr in enumerate([0.5, 2, 0])])

    policy = common.load_policy(common.Setup(tiny.arguments("grpo", tmp_path)), make_optimizer)
    for lr in (1e-3, 0, 1e-2):
        policy.set_lr(lr)
        assert [group["lr"] for group in policy.optimizer.param_groups] == [lr, 4 * lr, 0]


TOOL = """
import dataclasses, datetime, fractions
import numpy as np

class Hit: ...

@dataclasses.dataclass
class Hits:
    first: object

def show(code: str):
    return eval(code)

TOOLS = [show]

def reply(messages, row):
    return {"role": "user", "content": "Again", "hit": Hit()}

def score(response, answer):
    return 0
"""


def test_a_tools_output_is_the_same_text_in_every_process(tmp_path):
    texts = {
        "{'pear', 'fig', 'apple'}": '["apple", "fig", "pear"]',
        "{'n': frozenset([10, 9, 'a', 2.5])}": '{"n": [2.5, 9, 10, "a"]}',
        "[datetime.date(2020, 1, 2), fractions.Fraction(1, 3), np.int64(4)]": '["2020-01-02", "1/3", "4"]',
        "b'x'": "\"b'x'\"",
    }
    unstable = ["Hit()", "[Hits(Hit())]", "(x for x in 'a')", "{Hit()}"]
    reward(tmp_path, TOOL)
    orders = []
    for seed in "12":
        with mock.patch.dict(os.environ, PYTHONHASHSEED=seed), Pool(str(tmp_path / "own.py"), workers=1) as pool:
            calls = [("show", {"code": code}) for code in ["''.join(set('abcdefghijkl'))", *texts, *unstable]]
            order, *outputs = helpers.call_tools(pool, calls)
            failures = [*outputs[len(texts) :], *helpers.replies(pool, [([{"role": "assistant", "content": ""}], {})])]
        orders.append(order)
        assert outputs[: len(texts)] == list(texts.values())
        assert all("prints as a memory address" in failure.cause for failure in failures)
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group-size 10000000", "30,000,000 responses, and a step holds at most"),
        ("--prompts-per-step 1000000000000", "a step holds at most"),
        ("--eval-samples 10000000", "--eval-samples must be at most"),
        ("--max-staleness 1", "needs --rollout-budget"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        tiny.train("grpo", tmp_path, flags)
