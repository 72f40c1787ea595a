"""Rows for an environment: they need no answer, and a function may make them."""

import json
import random
from types import SimpleNamespace

import numpy
import pytest
from loader import load

import tiny
from plain_rlvr.train import hub


def test_rows_for_an_environment_need_no_answer_but_keep_one(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"prompt": "Guess."}) + "\n" + json.dumps({"prompt": "Again.", "answer": 7}))
    assert [problem.answer for problem in load(path).problems] == ["7"]
    loaded = load(path, needs_answer=False)
    assert [problem.answer for problem in loaded.problems] == [None, "7"]
    assert "dropped" not in loaded.report
    with pytest.raises(SystemExit, match="column 'anwser' is missing"):
        load(path, needs_answer=False, answer_key="anwser")


def write(folder, body, name="task.py"):
    (folder / name).write_text(f"import os, random, numpy\n\ndef train():\n    {body}\n\ntest = train\n")
    return f"{folder / name}:train"


def test_a_function_gives_the_problems_that_a_file_of_its_rows_does(tmp_path, capfd):
    rows = [{"question": "Größe\u2028of 7?", "answer": "007"}, {"question": "Half of 5?", "answer": 2.5, "x": [None]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "beside.py").write_text(f"ROWS = {rows!a}")
    made = load(write(tmp_path, "import beside; print('noise'); return beside.ROWS"), sees_row=True)
    assert made.fingerprint == load(tmp_path / "rows.jsonl", sees_row=True).fingerprint
    assert [problem.row for problem in made.problems] == rows
    assert made.sources == ["task_train"] and capfd.readouterr().out == ""


def test_rows_depend_on_the_functions_name_and_on_no_state_of_the_caller(tmp_path, monkeypatch):
    source = write(tmp_path, "yield dict(question=str(hash('a')), answer=random.random(), x=numpy.random.rand())")
    found = []
    for seed in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        random.seed(seed)
        numpy.random.seed(seed)
        found.append(load(source).problems[0].row)
        assert random.random() == random.Random(seed).random()
        assert numpy.random.rand() == numpy.random.RandomState(seed).rand()
    held_out = load(source.replace(":train", ":test")).problems[0].row
    assert found[0] == found[1] and held_out["answer"] != found[0]["answer"] and held_out["x"] != found[0]["x"]


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("yield {}; 1 / 0", "task.py:train", r"after 1 rows, ZeroDivisionError: division by zero \(line 4\)"),
        ("yield (", "task.py:train", r"SyntaxError.*line 4"),
        ("yield {}", "task.py:trian", "has no attribute 'trian'"),
        ("yield {}", "task.py", "write FILE.py:function"),
        ("yield {}", "other/task.py:train", "check the path"),
        ("yield 'text'", "task.py:train", "yielded 'text'.*each a dict"),
        ("yield {'answer': {1}}", "task.py:train", "set is not JSON serializable"),
        ("os._exit(3)", "task.py:train", "ended with status 3"),
        ("raise SystemExit", "task.py:train", "SystemExit"),
        ("return []", "task.py:train", "it is empty"),
        ("while True: yield {}", "task.py:train", "after 1,000,000 rows"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capfd, body, name, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, body)
    with pytest.raises(SystemExit, match=f"error: --eval-data {name}: .*{message}"):
        load(name, is_evaluation=True)
    assert "Traceback" not in capfd.readouterr().err


STEADY = "return ({'question': f'{random.randrange(999)}+1=', 'answer': '1'} for _ in range(6))"
UNSTEADY = STEADY.replace("random.", "random.SystemRandom().")


def test_a_run_on_a_function_resumes_as_if_unbroken(in_files, tmp_path, capsys):
    flags = f"--data {write(tmp_path, STEADY)}"
    for out, steps in [("whole", 2), ("resumed", 1), ("resumed", 2)]:
        tiny.train("grpo", tmp_path / out, f"{flags} --steps {steps}")
    assert tiny.log(tmp_path / "resumed", "digests") == tiny.log(tmp_path / "whole", "digests")
    assert "other rows" not in capsys.readouterr().err


def test_a_resume_on_other_rows_is_refused_with_the_cause(in_files, tmp_path, capsys):
    flags = f"--data {write(tmp_path, UNSTEADY)}"
    tiny.train("grpo", tmp_path / "run", f"{flags} --steps 1")
    with pytest.raises(SystemExit, match="--data differs"):
        tiny.train("grpo", tmp_path / "run", flags)
    assert "task.py:train gives other rows each time" in capsys.readouterr().err


def test_every_rank_reads_the_first_ranks_rows(tmp_path):
    source, sent, rows = write(tmp_path, UNSTEADY), [], []
    for rank in (0, 1):
        ranks = SimpleNamespace(rank=rank, gather=lambda value: sent.append(value) or sent)
        with hub.rows_from_first_rank(ranks, {source: "--data"}):
            rows.append(load(source).fingerprint)
    assert rows[0] == rows[1] != load(source).fingerprint and sent[1] == {}
