"""The commands beside training: evaluate.py, the small ones, and the demo's task and reward."""

import json
import re
import runpy
import sys
from unittest import mock

import pytest
import tyro

import evaluate
import tiny
from plain_rlvr.data import word_problems
from plain_rlvr.model import memory_plan, memory_terms
from plain_rlvr.verifiers import last_number

pytestmark = pytest.mark.usefixtures("in_files")


def test_evaluating_a_run_repeats_its_last_evaluation_and_saves_every_response(tmp_path):
    last = tiny.train("dapo", tmp_path / "run", "--eval-every 2 --eval-samples 8")[-1]
    flags = f"--model {tmp_path}/run --data test.jsonl train.jsonl --out {tmp_path}/out --reward reward.py"
    settings = evaluate.sampling_settings(tyro.cli(evaluate.Args, args=flags.split()))
    evaluate.main(settings)
    results = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert results["test"] == {name: last[f"eval/test/{name}"] for name in results["test"]}
    rows = [row for row in tiny.log(tmp_path / "out", "responses") if row["set"] == "train"]
    assert len(rows) == 48 and sum(row["score"] for row in rows) / 48 == pytest.approx(results["train"]["avg@8"])
    with pytest.raises(SystemExit, match="holds an evaluation"):
        evaluate.main(settings)


def test_evaluate_takes_the_runs_evaluation_seed_unless_a_seed_is_given(tmp_path):
    def responses(name, **seeds):
        tiny.evaluate(tmp_path / "run", tmp_path / name, **seeds)
        return [(row["response"], row["parts"]) for row in tiny.log(tmp_path / name, "responses")[::2]]

    tiny.train("grpo", tmp_path / "run", "--steps 1 --eval-every 1 --eval-seed 7")
    logged = [(row["response"], row["parts"]) for row in tiny.log(tmp_path / "run", "eval_samples")[3:]]
    assert logged == responses("a") != responses("b", seed=0) == responses("c", seed=7, eval_seed=0)


def test_an_evaluation_plans_for_frozen_weights_and_names_its_own_flag(tmp_path):
    with mock.patch.object(memory_plan, "make", side_effect=memory_plan.make) as make:
        tiny.evaluate("model", tmp_path / "a", data=("test.jsonl",), max_new_tokens=4)
    job = make.call_args.args[0]
    terms = memory_terms.resident_terms(job, mock.Mock(parallel="ddp"))
    assert terms == {"policy weights": 4 * job.policy.parameters, "policy gradients": 0, "policy optimizer": 0}
    with pytest.raises(SystemExit, match="^error: --data missing--eval-data.jsonl"):
        tiny.evaluate("model", tmp_path / "b", data=("missing--eval-data.jsonl",), max_new_tokens=4)


def test_the_demos_answers_are_right_and_its_test_calculations_unseen():
    calculations = {"train": set(), "test": set()}
    for split, seen in calculations.items():
        for row in word_problems.rows(split):
            a, b = map(int, re.findall(r"\d+", row["question"]))
            sign = "+" if "more" in row["question"] else "-" if re.search("away|lost", row["question"]) else "*"
            assert int(row["answer"]) == {"+": a + b, "-": a - b, "*": a * b}[sign]
            seen.add((sign, min(a, b), max(a, b)))
    assert calculations["test"] and not calculations["test"] & calculations["train"]


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("Ada has 3 + 4 = 7 pens.", "7", 1),
        *[(response, "7", 0) for response in ("Ada has 7", "7, then 8.", "It is 17.", "0.7.", "-7.", "It is .7.")],
        *[("It is 43.", answer, 1) for answer in ("43.0", "043", "4.3e1", "$43.00", 43.0)],
        *[(response, "1250.5", 1) for response in ("It costs $1,250.50.", "1250.500!")],
        ("It is 1000000.", "1,000,000", 1),
        ("It is 1,250.", "250", 0),
        ("Count 1,2,3.", "3", 1),
        ("Count 100,2000.", "2000", 1),
        ("So 9-2.", "2", 1),
        ("It is -0.0.", "0", 1),
        ("It is 100.", "1", 0),
        (f"It is {'1' * 40}2.", "1" * 41, 0),
        ("No number.", "none", 0),
    ],
)
def test_last_number_compares_values(response, answer, score):
    assert last_number.score(response, answer) == score


def test_last_number_reports_references_that_it_cannot_match():
    last_number.check_answer("43.0")
    with pytest.raises(ValueError, match="not a plain number"):
        last_number.check_answer("3/4")


def test_evaluating_a_run_treats_rewards_as_the_run_did_and_cuts_no_prompt(tmp_path):
    flags = "--long-prompts cut --max-prompt-tokens 4 --reward-timeout 77 --compute-dtype bfloat16 --steps 1"
    tiny.train("grpo", tmp_path / "run", flags)
    settings = evaluate.sampling_settings(
        evaluate.Args(model=f"{tmp_path}/run", out=tmp_path / "out", reward="reward.py")
    )
    assert (settings.reward_timeout, settings.compute_dtype) == (77, "bfloat16")
    evaluate.main(settings)
    assert {row["prompt"] for row in tiny.log(tmp_path / "out", "responses")} == {"7+1=", "88+1=", "9+1="}


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        (f"run_folder.py {tiny.ROOT}/tests/fixtures/format_1/run", "checkpoint of step 2: whole"),
        ("benchmarks/ablate.py dapo --print-commands", "# naive GRPO"),
    ],
)
def test_the_small_commands(monkeypatch, capsys, words, printed):
    monkeypatch.setattr(sys, "argv", words.split())
    try:
        runpy.run_path(tiny.ROOT / "scripts" / sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    assert printed in capsys.readouterr().out
