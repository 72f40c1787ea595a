"""Which rows are distinct problems depends on what the reward sees."""

import json

import pytest

import prepare
import tiny
from plain_rlvr import settings
from plain_rlvr.data.cells import Problem
from plain_rlvr.rollout.task import Task

pytestmark = pytest.mark.usefixtures("in_files")

PLAIN = "def score(response, answer): return 1\n"
WITH_ROW = "def score(response, answer, row): return len(response) % 2 == row['secret'] % 2\n"
WITH_REPLY = f"{PLAIN}def reply(messages, row): return str(row['secret'])\n"
CUT = "--long-prompts cut"
TURNS = "--chat-template dialogue.jinja --max-turns 2"


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def secrets(*numbers):
    return [{"question": "1=", "secret": number} for number in numbers]


def reward_flag(folder, source):
    (folder / "own.py").write_text(source)
    return f"--reward {folder}/own.py"


def task(folder, flags):
    made = Task(tiny.arguments("grpo", folder / "run", flags))
    made.reward.close()
    return made


@pytest.mark.parametrize(
    ("reward", "flags", "kept"),
    [(WITH_ROW, "", [0, 1, 2]), (WITH_REPLY, TURNS, [0, 1, 2]), (WITH_REPLY, "--max-turns 1", [0]), (PLAIN, "", [0])],
    ids=["score", "reply", "ignored reply", "neither"],
)
def test_rows_are_distinct_where_the_reward_sees_them(tmp_path, capsys, reward, flags, kept):
    train = write(tmp_path / "a.jsonl", [*secrets(0, 1, 2), {"secret": 1, "question": "1="}])
    held_out = write(tmp_path / "b.jsonl", secrets(7, 8, 2))
    flags += f" --data {train} --eval-data {held_out} --eval-every 1 --answer-key none {reward_flag(tmp_path, reward)}"
    made = task(tmp_path, f"{flags} --keep-overlap")
    assert [problem.row["secret"] for problem in made.train.problems] == kept
    assert len(made.evaluation["b"]) == len(kept)
    printed = capsys.readouterr()
    assert "1 training problems also occur in b" in printed.out
    assert ("the reward can see, kept: 2" if len(kept) > 1 else "repeats may differ in other columns") in printed.out
    if len(kept) > 1:
        assert [problem.row["secret"] for problem in task(tmp_path, flags).train.problems] == [0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "^error: --other .*b.jsonl: has no usable rows"), (secrets(0), "also occurs in --other; evaluate")],
)
def test_errors_call_an_evaluation_set_by_the_flag_that_named_it(tmp_path, monkeypatch, rows, message):
    monkeypatch.setattr(settings.Args, "evaluation_flag", "--other")
    flags = f"--data {write(tmp_path / 'a.jsonl', secrets(0))} --eval-data {write(tmp_path / 'b.jsonl', rows)}"
    with pytest.raises(SystemExit, match=message):
        task(tmp_path, f"{flags} --eval-every 1 --answer-key secret")


def test_prepare_keeps_distinct_rows_if_asked(tmp_path):
    source = write(tmp_path / "a.jsonl", secrets(0, 1, 0))
    prepare.main([str(source), "--answer-key", "none", "--distinct-rows", "--out", str(tmp_path / "b.jsonl")])
    assert [row["secret"] for row in tiny.log(tmp_path, "b")] == [0, 1]


def test_an_edit_to_a_column_that_the_reward_sees_refuses_a_resume(tmp_path):
    flags = f"--data {write(tmp_path / 'a.jsonl', secrets(0))} --answer-key none {reward_flag(tmp_path, WITH_ROW)}"
    tiny.train("grpo", tmp_path / "run", f"{flags} --steps 1")
    write(tmp_path / "a.jsonl", secrets(1))
    with pytest.raises(SystemExit, match="--data differs"):
        tiny.train("grpo", tmp_path / "run", flags)


CASES = '[{"input": "1", "output": "2"}]'


@pytest.mark.parametrize(
    ("reward", "answer"),
    [(PLAIN, CASES), (f"{PLAIN}from verify_code import check_answer", {"inputs": ["1"], "outputs": ["2"]})],
)
def test_an_own_reward_gets_a_list_of_tests_as_written_unless_it_refuses_one(tmp_path, reward, answer):
    data = write(tmp_path / "a.jsonl", [{"question": "1=", "answer": CASES}])
    assert task(tmp_path, f"--data {data} {reward_flag(tmp_path, reward)}").train.problems[0].answer == answer


def test_a_given_prompt_over_the_limit_is_an_error_unless_it_may_be_cut(tmp_path):
    dropping, cutting = (task(tmp_path, f"--max-prompt-tokens 8 --long-prompts {how}") for how in ("drop", "cut"))
    fits, too_long = (Problem(digits, "1", {}) for digits in ("12345678", "123456789"))
    assert dropping.tokenizer.decode(dropping.encode(fits)) == "12345678"
    assert cutting.tokenizer.decode(cutting.encode(too_long)) == "23456789"
    with pytest.raises(SystemExit, match="'123456789' is over --max-prompt-tokens 8.*--long-prompts cut"):
        dropping.encode(too_long)


PYTEST_ROWS = tiny.ROOT / "tests/fixtures/faults/data/pytest_style.jsonl"
ONLY_RAISES = """import pytest
@pytest.mark.parametrize("n", [1, 3])
def test_odd(n):
    with pytest.raises(ValueError):
        halve(n)"""


def test_tests_written_for_pytest_pass_a_right_program_and_fail_a_wrong_one(tmp_path):
    rows = [json.loads(line) for line in PYTEST_ROWS.read_text().splitlines()]
    rows.append(rows[0] | {"question": "5", "test": ONLY_RAISES, "solution": rows[0]["program"]})
    made = Task(tiny.arguments("grpo", tmp_path, f"--data {write(tmp_path / 'a.jsonl', rows)} --reward code {CUT}"))
    answers = [problem.answer for problem in made.train.problems]
    with made.reward:
        for program, score in [(rows[0]["program"], 1), ("def halve(n): return n", 0)]:
            results = made.reward.score([f"```python\n{program}\n```"] * 5, answers)
            assert [(result.score, result.status) for result in results] == [(score, "ok")] * 5


def test_a_reward_that_cannot_read_converted_tests_gets_them_as_they_were_written(tmp_path):
    (tmp_path / "own.py").write_text(
        f"{PLAIN}def check_answer(answer):\n    if 'asserts' not in answer: raise ValueError"
    )
    made = task(tmp_path, f"--data {PYTEST_ROWS} --reward {tmp_path}/own.py {CUT}")
    assert all("asserts" in problem.answer for problem in made.train.problems)
