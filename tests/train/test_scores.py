"""A score is that of the whole named set: nothing is dropped from it, trained on first, or lost to our own failure."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tyro

import common
import evaluate
import tiny
from plain_rlvr.model import model_files
from plain_rlvr.rollout.task import Task

pytestmark = pytest.mark.usefixtures("in_files")

CHECKED = f"{tiny.REWARD}\ndef check_answer(answer):\n    int(answer)\n"
TRAINING = ["1+1=", "22+1=", "333+1=", "4+1=", "55555+1=", "66+1="]


def write(path, *problems):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in problems))
    return path


def questions(out, flags):
    task = Task(tiny.arguments("grpo", out, f"--eval-every 1 {flags}"))
    task.reward.close()
    assert [problem.id for problem in task.train.problems] == list(range(len(task.train.problems)))
    return [problem.question for problem in task.train.problems]


def evaluated(out, flags):
    evaluate.main(evaluate.sampling_settings(tyro.cli(evaluate.Args, args=f"--out {out} --nproc 1 {flags}".split())))
    return json.loads((out / "results.json").read_text())["results"]


@pytest.mark.parametrize("flags", ["", "--long-prompts cut"])
def test_a_prompt_over_the_training_limit_is_asked_whole(tmp_path, capsys, flags):
    asked = ["1" * 40 + "=", "7+1="]
    data = write(tmp_path / "set.jsonl", *((question, "1") for question in asked))
    last = tiny.train("grpo", tmp_path / "run", f"--eval-data {data} --eval-every 1 --steps 1 {flags}")[-1]
    assert last["eval/set/problems"] == 2 and "| 2 problems" in capsys.readouterr().out
    assert [row["prompt"] for row in tiny.log(tmp_path / "run", "eval_samples")] == asked * 2
    results = evaluated(tmp_path / "out", f"--model {tmp_path}/run --reward reward.py")["set"]
    assert results == {name: last[f"eval/set/{name}"] for name in results}
    setup = common.Setup(tiny.arguments("grpo", tmp_path / "other", f"--eval-data {data} --eval-every 1"))
    setup.task.reward.close()
    assert setup.plan.max_tokens == 41 + 10  # what vLLM makes room for


@pytest.mark.parametrize(
    ("problem", "message"),
    [(("1" * 119, "1"), "119 tokens.*context of 128"), (("", "1"), "line 2 has an answer but no prompt")],
)
def test_a_problem_that_cannot_be_asked_stops_the_run(tmp_path, problem, message):
    data = write(tmp_path / "set.jsonl", ("7+1=", "8"), problem)
    with mock.patch.object(model_files, "map_weights") as load, pytest.raises(SystemExit, match=message):
        tiny.train("grpo", tmp_path / "run", f"--eval-data {data} --eval-every 1")
    assert not load.called


def test_repeats_of_the_whole_set_are_left_out_of_training_and_counted(tmp_path, capsys):
    data = write(tmp_path / "set.jsonl", ("7+1=", "8"), ("22+1=", "23"), (" 4+1=", "05"))
    flags = f"--eval-data {data} --eval-problems 1"
    assert questions(tmp_path, flags) == ["1+1=", "333+1=", "55555+1=", "66+1="]
    assert "2 training problems also occur in set, and are left out" in capsys.readouterr().out
    assert questions(tmp_path, f"{flags} --keep-overlap") == TRAINING
    assert questions(tmp_path, f"--eval-data {Path.cwd()}/train.jsonl") == TRAINING
    with pytest.raises(SystemExit, match="every training problem.*--keep-overlap"):
        questions(tmp_path, f"--eval-data {shutil.copy('train.jsonl', tmp_path)}")


def test_a_folder_that_is_named_twice_still_gives_two_splits(tmp_path):
    write(tmp_path / "data/train.jsonl", ("1=", "1"), ("2=", "2"))
    write(tmp_path / "data/test.jsonl", ("2=", "2"))
    assert questions(tmp_path, f"--data {tmp_path}/data --eval-data {tmp_path}/data") == ["1="]
    assert questions(tmp_path, f"--data {tmp_path}/data --eval-data {tmp_path}/data:train") == ["1=", "2="]


def test_unreadable_references_are_not_trained_on_and_make_the_score_a_range(tmp_path, capsys):
    (tmp_path / "own.py").write_text(CHECKED.replace("float(", "1 or float("))
    train = write(tmp_path / "a.jsonl", ("1=", "1"), ("2=", "?"), ("3=", "3"))
    held_out = write(tmp_path / "b.jsonl", ("4=", "4"), ("5=", "?"), ("6=", None), ("7=", "7"))
    flags = f"--data {train} --eval-data {held_out} --eval-every 1 --reward {tmp_path}/own.py --log-all-responses"
    last = tiny.train("grpo", tmp_path / "run", f"{flags} --steps 1")[-1]
    assert {row["question"] for row in tiny.log(tmp_path / "run", "samples")} == {"1=", "3="}
    assert [last[f"eval/b/{name}"] for name in ("problems", "avg@2", "upper_bound")] == [4, 0.5, 1]
    assert "avg@2 50.0% to 100.0%" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="could not score all of b"):
        evaluated(tmp_path / "out", f"--model {tmp_path}/run --reward {tmp_path}/own.py")
    assert json.loads((tmp_path / "out/results.json").read_text())["results"]["b"]["failed"] == 0.5


def test_evaluate_writes_every_sets_results_before_a_broken_reward_fails_it(tmp_path):
    (tmp_path / "own.py").write_text("def score(response, answer):\n    return 1 / 0\n")
    flags = f"--model model --data test.jsonl train.jsonl --reward {tmp_path}/own.py --max-new-tokens 4 --samples 1"
    with pytest.raises(SystemExit, match="could not score all of test, train"):
        evaluated(tmp_path, flags)
    assert json.loads((tmp_path / "results.json").read_text())["results"]["train"]["upper_bound"] == 1
    assert len(tiny.log(tmp_path, "responses")) == 9


def test_every_model_in_a_run_folder_is_evaluated_as_the_run_was(tmp_path):
    flags = "--eval-every 1 --steps 1 --keep-best --temperature 0.5 --system-prompt 9 --chat-template dialogue.jinja"
    last = tiny.train("grpo", tmp_path / "run", flags)[-1]
    (tmp_path / "link").symlink_to(tmp_path / "run/model")
    for name in ("run/model/", "run/best", "run/checkpoints/step_1", "link"):
        settings = evaluate.sampling_settings(evaluate.Args(model=f"{tmp_path}/{name}", reward="reward.py"))
        assert (settings.temperature, settings.system_prompt) == (0.5, "9")
    results = evaluated(tmp_path / "out", f"--model {tmp_path}/run/model --reward reward.py")["test"]
    assert results == {name: last[f"eval/test/{name}"] for name in results}


FIRST_WORD = "def extract(response):\n    return response.split()[0]\n"
BY_VALUE = f"{FIRST_WORD}def score(response, answer):\n    return int(extract(response)) == int(answer)"
ANY_EVEN = f"{FIRST_WORD}def score(response, answer):\n    return int(extract(response)) % 2 == 0"


@pytest.mark.parametrize(
    ("reward", "said", "majority"),
    [
        (BY_VALUE, "1 1 1 8 8 08 08", 1),
        (BY_VALUE, "8 8 8 1 1 01 001", 0),  # wrong answers unite too
        (BY_VALUE, "8 08 1 2 3", 1),
        (BY_VALUE, "1 8 01 08", 0),  # the first wins a tie
        (ANY_EVEN, "1 1 1 2 2 4 4", 0),  # different right answers do not
        ("last-number", "1 1 1 8 8 8.0 8.0", 1),
    ],
)
def test_answers_that_the_reward_finds_equal_vote_together(tmp_path, reward, said, majority):
    if "def " in reward:
        (tmp_path / "own.py").write_text(reward)
        reward = tmp_path / "own.py"
    said = said.split()
    flags = f"--reward {reward} --eval-every 1 --eval-problems 1 --eval-samples {len(said)} --instruction ''"
    setup = common.Setup(tiny.arguments("grpo", tmp_path, flags))
    sampler = common.Sampler(setup)
    common.load_policy(setup, None)
    texts = {}

    def scripted(response):
        return texts.setdefault(response.seed, said[len(texts) % len(said)]) + " ."

    with mock.patch.object(setup.task.turns, "last", scripted), sampler.awake(), setup.task.reward:
        ((_, groups),) = sampler.evaluation_sets()
    assert common.evaluation_metrics(groups)[f"maj@{len(said)}"] == majority


@pytest.mark.parametrize(("parameters", "answers"), [("", ["2", "2.0"]), (", row", ["2", "2"])])
def test_every_copy_of_a_repeated_problem_is_left_out(tmp_path, parameters, answers):
    (tmp_path / "own.py").write_text(f"def score(response, answer{parameters}): return 1")
    rows = [{"question": "1+1=", "answer": answer, "id": number} for number, answer in enumerate(answers)]
    (tmp_path / "a.json").write_text(json.dumps([*rows, {"question": "3=", "answer": "3", "id": 2}]))
    flags = f"--data {tmp_path}/a.json --eval-data {write(tmp_path / 'b.jsonl', ('1+1=', '$2$'))}"
    assert questions(tmp_path, f"{flags} --reward {tmp_path}/own.py") == ["3="]


def test_a_run_may_lie_in_a_folder_called_checkpoints(tmp_path):
    tiny.train("grpo", tmp_path / "checkpoints/run", "--steps 1 --temperature 0.5")
    for name in ("", "model", "checkpoints/step_1"):
        given = evaluate.Args(model=f"{tmp_path}/checkpoints/run/{name}", reward="reward.py")
        assert evaluate.sampling_settings(given).temperature == 0.5
