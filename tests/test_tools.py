"""The commands beside training: evaluate.py, and the demo's task."""

import json
import re

import pytest
import tyro

import evaluate
import tiny
import verify_last_number
import word_problems

pytestmark = pytest.mark.usefixtures("in_files")


def test_evaluating_a_run_repeats_its_last_evaluation_and_saves_every_response(tmp_path):
    last = tiny.train("dapo", tmp_path / "run", "--eval-every 2 --eval-samples 8")[-1]
    flags = f"--model {tmp_path}/run --data test.jsonl train.jsonl --out {tmp_path}/out --engine torch --nproc 1"
    settings = evaluate.sampling_settings(tyro.cli(evaluate.Args, args=flags.split()))
    evaluate.main(settings)
    results = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert results["test"] == {name: last[f"eval/test/{name}"] for name in results["test"]}
    rows = [row for row in tiny.log(tmp_path / "out", "responses") if row["set"] == "train"]
    assert len(rows) == 48 and sum(row["score"] for row in rows) / 48 == pytest.approx(results["train"]["avg@8"])
    with pytest.raises(SystemExit, match="holds an evaluation"):
        evaluate.main(settings)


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
    ("response", "score"),
    [("Ada has 3 + 4 = 7 pens.", 1), ("Ada has 7", 0), ("7, then 8.", 0), ("It is 17.", 0), ("0.7.", 0), ("-7.", 0)],
)
def test_the_demos_reward(response, score):
    assert verify_last_number.score(response, "7") == score
