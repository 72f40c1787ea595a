"""Published forms of data give whole problems, and the flags about prompts do what they say.

The files in fixtures/faults are model-labelled. Each is a small input in the form of a public data set.
"""

import json
import runpy
import sys
from unittest import mock

import loader
import pyarrow.parquet
import pytest
import transformers

import common
import prepare
import tiny
from plain_rlvr.data import sources
from plain_rlvr.data.cells import Problem
from plain_rlvr.data.prompts import encode

FAULTS = tiny.ROOT / "tests/fixtures/faults"
OPEN = "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    with mock.patch.object(sys, "argv", ["", str(folder)]):
        runpy.run_path(FAULTS / "scripted_models.py")
    return folder


@pytest.fixture(scope="module")
def tokenizer(models):
    return transformers.AutoTokenizer.from_pretrained(models / "chatml")


@pytest.fixture
def load(tmp_path, tokenizer):
    """Load a file of fixtures/faults/data, or rows."""

    def load(content, **options):
        path = FAULTS / "data" / content if isinstance(content, str) else write(tmp_path / "rows.jsonl", content)
        return loader.load(path, tokenizer, **options)

    return load


@pytest.fixture
def seen(load, tokenizer):
    """The first prompt as the model sees it."""
    return lambda *given, **options: tokenizer.decode(encode(load(*given, **options).problems[0], tokenizer, 500))


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def user(text):
    return [{"role": "user", "content": text}]


PRIMES = "Which of these is prime?\nA. 21\nB. 27\nC. 29\nD. 33"
PETS = "Q\nA. cat\nB. dog\nC. eel"


@pytest.mark.parametrize(
    ("content", "prompt", "answer"),
    [
        ("body_question.jsonl", "Ana has 12 pears and eats 5.\nHow many are left?", "7.0"),
        ("choices_index.jsonl", PRIMES, "C"),
        ("options_letter.jsonl", "Which of these is a square?\nA) 18 B) 49 C) 50 D) 63", "B"),
        ("content_parts.jsonl", [{"role": "system", "content": "Be brief."}, *user("What is 6 * 7?")], "42"),
        ("from_value.json", user("What is 6 * 7?"), "42"),
        ("empty_answer_label.jsonl", "Which is even? (A) 3 (B) 8", "B"),
        ("solution_unboxed.jsonl", "A pump fills 1/4 of a tank in 9 minutes. How long for all of it?", "36"),
        (
            [{"passage": "P", "question": "Q", "options": ["(A)cat", "(B)dog", "(C)eel"], "label": "B"}],
            f"P\n{PETS}",
            "B",
        ),
        (
            [{"question": "Q", "choices": {"text": ["cat", "dog", "eel"], "label": [*"ABC"]}, "answerKey": "B"}],
            PETS,
            "B",
        ),
        ([{"question": "Q", "options": {"A": "cat", "B": "dog", "C": "eel"}, "answer": "dog"}], PETS, "B"),
        ([{"question": "Q", "A": "cat", "B": "dog", "C": "eel", "answer": "cat"}], PETS, "A"),
        ([{"question": "Q", "A": "x", "B": "", "C": "z", "answer": "C"}], "Q\nA. x\nC. z", "C"),
        ([{"question": "Q", "options": [3, 6, 7, 8], "answer": 3}], "Q\nA. 3\nB. 6\nC. 7\nD. 8", "A"),
        ([{"question": "Q", "options": ["cat", "dog", "eel"], "answer": 1.0}], PETS, "B"),
        ([{"question": "4 + 5 - 7?", "a": 4, "b": 5, "c": 7, "answer": 2}], "4 + 5 - 7?", "2"),
        ([{"instruction": "Square it.", "input": 12, "output": "144"}], "Square it.\n12", "144"),
        ([{"problem": "Q", "solution": "6*6=36. The answer is 36."}], "Q", "36"),
        (
            [{"conversations": [{"from": "Human", "value": "Q"}, {"from": "GPT", "value": "2"}], "answer": 2}],
            user("Q"),
            "2",
        ),
        ([{"question": "Q", "choices": "['cat', 'dog', 'eel']", "answer": 0}], PETS, "A"),
        ([{"question": "Q (A) cat (B) dog", "choices": ["cat", "dog"], "answer": "B"}], "Q (A) cat (B) dog", "B"),
        ([{"question": "Cat or dog?", "choices": ["Cat", "dog"], "answer": 1}], "Cat or dog?\nA. Cat\nB. dog", "B"),
        ([{"instruction": "Add.", "input": "1, 2", "output": "3"}], "Add.\n1, 2", "3"),
        ([{"body": "S.", "question": "S. Q", "answer": 1}], "S. Q", "1"),
        ([[[{"from": "human", "value": "Q"}, {"from": "assistant", "ground_truth": {"value": "4"}}]]], user("Q"), "4"),
        ([{"question": "Q", "answer": "['\\frac{1}{2}']"}], "Q", "\\frac{1}{2}"),
        ([{"question": "Q", "answer": "[7]"}], "Q", "[7]"),
        ([{"question": "Q", "answer": "['1', '2']"}], "Q", "['1', '2']"),
    ],
)
def test_usual_forms_and_their_clean_copies(load, tmp_path, content, prompt, answer):
    data = load(content)
    assert (data.problems[0].prompt, data.problems[0].answer) == (prompt, answer)
    prepare._write(data.problems, tmp_path / "copy.jsonl")
    assert loader.load(tmp_path / "copy.jsonl").fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("list_as_text.jsonl", ["7", "$\\frac{3}{2}$", "4.8"]),
        ("keyed_lines.jsonl", ["2", "3", "4", "5"]),
        ("two_splits", ["7", "2.5"]),
        ("body_question.jsonl", ["7.0", "3.0", "24.0"]),
    ],
)
def test_every_row_is_read(load, name, answers):
    assert [problem.answer for problem in load(name).problems] == answers


@pytest.mark.parametrize(
    ("content", "reported"),
    [
        ("pretemplated.jsonl", "already templated"),
        ("raw_dialogue.jsonl", "--chat-template none"),
        ("prefill.jsonl", "--continue-final-message"),
        ("choices_index.jsonl", "index of a choice, counted from 0: 1"),
        ([{"prompt": user("Q"), "choices": ["cat", "cod"], "answer": 0}], "unused columns: choices"),
        ([{"question": "Q", "options": {"level": "easy"}, "answer": 2}], "unused columns: options"),
        ([{"problem": "Q", "solution": "2", "test": "AMC 8"}], "unused columns: test"),
        ([{"question": "Factor it.", "n": "1001", "answer": 2}], "unused columns: n"),
        ([{"question": f"Q{n}", "choices": ["", "x"], "answer": n} for n in (None, -1, 1)], "no answer, dropped: 2"),
        ("two_splits", "skipped: testing.jsonl"),
        ("decimal_commas.csv", "3 (first: line 2: 2,5; line 3: 1234,5; line 4: 1,25)"),
        (
            [{"problem": "Q", "solution": "First add the two parts, and then you have the whole sum."}],
            "column solution",
        ),
        ([{"train": [{"question": "Q", "answer": 1}], "test": [{"question": "R", "answer": 2}]}], "split: train"),
    ],
)
def test_the_report(load, content, reported):
    assert reported in load(content).report


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": user([{"type": "image_url", "image_url": {}}])}, {}, "line 1: .*'image_url'"),
        ({"choices": ["1", "2", "3"], "answer": "2"}, {}, "index or the text"),
        ({"choices": ["cat", "dog"], "answer": 2}, {}, "nor a 0-based index"),
        ({}, {"prompt_template": "{{ Body }}"}, "line 1: --prompt-template.*'Body' is undefined.*'question'"),
        ({}, {"prompt_template": "{{ question.__class__.__mro__ }}"}, "unsafe"),
        ({}, {"prompt_template": "{{ question"}, "not valid Jinja"),
        ({}, {"prompt_template": "missing.jinja"}, "is no file"),
        ({}, {"chat_template": "missing.jinja"}, "--chat-template missing.jinja: cannot read"),
        ({}, {"chat_template_kwargs": "enable_thinking=false"}, "--chat-template-kwargs .* not a JSON object"),
    ],
)
def test_mistakes(load, row, options, message):
    with pytest.raises(SystemExit, match=message):
        load([{"question": "Q", "answer": 1} | row], **options)


def test_a_script_of_asserts_is_a_code_problem(load):
    import verify_code

    (problem,) = load("assert_script.jsonl").problems
    program = "```python\nclass Solution:\n    def twice(self, n):\n        return {}\n```"
    assert [verify_code.score(program.format(body), problem.answer) for body in ("2 * n", "4", "1")] == [1, 0.5, 0]
    for script in ("def test_f():\n    assert f() == 1", "def check(g):\n    assert g() == 1\ncheck(f)"):
        (problem,) = load([{"prompt": "Q", "test": script}]).problems
        assert [verify_code.score(f"```python\nf = lambda: {n}\n```", problem.answer) for n in (1, 2)] == [1, 0]


@pytest.mark.parametrize(("name", "count"), [("test_lists.jsonl", 4), ("livecodebench_columns.jsonl", 1)])
def test_published_lists_of_tests_tell_right_programs_from_wrong(load, name, count):
    import verify_code

    problems = load(name).problems
    assert len(problems) == count
    for problem in problems:
        programs = [problem.row["program"].replace("3", factor) for factor in "34"]
        assert [verify_code.score(f"```python\n{x}\n```", problem.answer) for x in programs] == [1, 0]


def test_livecodebench_rows_keep_their_private_tests_and_name_their_function(load):
    def cases(text):
        return json.dumps([{"input": f'"{text}"', "output": "4", "testtype": "functional"}])

    row = {"question_content": "Q", "public_test_cases": cases("####"), "private_test_cases": cases("abcd")}
    (problem,) = load([row | {"metadata": '{"func_name": "size"}'}]).problems
    assert problem.prompt == "Q\n\nWrite a function named `size`."
    assert problem.answer == {"inputs": ['"####"', '"abcd"'], "outputs": ["4", "4"], "fn_name": "size"}
    with pytest.raises(SystemExit, match="line 1: .*func_name"):
        load([row])
    with pytest.raises(SystemExit, match="line 1: .*pickled"):
        load([row | {"private_test_cases": "eJxrYJnKzgABAA=="}])


def test_dialogues_that_differ_only_in_a_tool_call_are_distinct(load):
    def row(tool, **empty):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": tool, "arguments": {}}}]}
        return {"prompt": [*user("Q"), call | empty, *user("And?")], "answer": 1}

    assert len(load([row("f"), row("g"), row("f", name=None)]).problems) == 2


def history(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"prompt": [*user("Q"), call, {"role": "tool", "content": "8"}, *user("And?")], "answer": "1"}


@pytest.mark.parametrize("arguments", [{"crate": "é"}, '{"crate": "é"}'])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ a | tojson }}", '{"crate": "é"}'),
        ("{{ '' + a }}", '{"crate": "é"}'),
        ("{{ a }}", '{"crate": "é"}'),
        ("{% for key, value in a | items %}{{ key }}={{ value }}{% endfor %}", "crate=é"),
    ],
)
def test_earlier_calls_get_their_arguments_as_the_template_takes_them(seen, tmp_path, arguments, written, expected):
    loop = "{% for m in messages %}{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}"
    (tmp_path / "chat.jinja").write_text(loop + written + "{% endfor %}{% endfor %}")
    assert seen([history(arguments)], chat_template=str(tmp_path / "chat.jinja")) == expected


def test_parquet_adds_no_keys_to_tools_or_calls(load, tmp_path):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    parameters = [{"a": {"type": "integer", "default": 1}}, {"a": {"type": "integer"}, "b": optional}]
    parameters += [{"a": {"type": "integer", "description": "Not null."}, "default": {"type": "string"}}, {}]
    tools = [{"name": "f", "parameters": {"properties": own}} for own in parameters]
    rows = [history(arguments) | {"tools": tools} for arguments in ({"a": 1}, {"b": "x"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    loaded = loader.load(tmp_path / "rows.parquet")
    for problem, row in zip(loaded.problems, rows, strict=True):
        assert problem.tools == tools
        assert problem.prompt == [message | {"content": message["content"] or ""} for message in row["prompt"]]


@pytest.mark.parametrize(
    ("row", "template", "unused"),
    [
        ({"question": "Q", "reward_model": {"ground_truth": 1}, "hint": "H"}, None, "hint, late"),
        ({"body": "S.", "question": "Q", "A": "x", "B": "y", "C": "z", "answer": "A"}, None, "late"),
        ({"question": "Q", "answer": 1, "the table": "T"}, '{{ row["the table"] }}', "question, late"),
        ({"question": "Q", "input_output": {"inputs": ["1"], "outputs": ["2"]}, "starter_code": "S"}, None, "late"),
        ({"question": "Q", "answer": [{"input": "1", "output": "2"}], "starter_code": "S"}, None, "late"),
    ],
)
def test_the_report_names_each_unused_column(load, row, template, unused):
    report = load([row] * 1500 + [row | {"late": "Rare text."}], prompt_template=template).report
    assert report.endswith(f"unused columns: {unused}")


def test_a_template_from_a_file_takes_rows_as_text(load, tmp_path):
    (tmp_path / "own.jinja").write_text("\ufeff{{ a }} {{ b }}{{ c }}\n")
    data = load([{"a": "{{ 7 * 7 }}", "b": 2.5, "c": None, "answer": 1}], prompt_template=str(tmp_path / "own.jinja"))
    assert data.problems[0].prompt == "{{ 7 * 7 }} 2.5" and "unused column" not in data.report


def test_what_the_model_sees(load, seen, tmp_path):
    rows = [{"question": " Q ", "answer": 1}]
    text = {
        name: json.loads((FAULTS / f"data/{name}.jsonl").read_text())["prompt"][0]["content"]
        for name in ("pretemplated", "raw_dialogue")
    }
    assert seen("pretemplated.jsonl", system_prompt="S") == text["pretemplated"]
    assert seen([{"prompt": turn("user", "Q") + OPEN, "answer": 1}], instruction="Go.") == turn("user", "Q") + OPEN
    assert seen("raw_dialogue.jsonl", chat_template="none") == text["raw_dialogue"]
    assert seen(rows, chat_template="none") == " Q "
    question = turn("user", "What is 6 * 7?") + OPEN
    assert seen("prefill.jsonl") == question
    assert seen("prefill.jsonl", continue_final_message=True) == question + "I will work through it.\n<think>"
    assert seen(rows, system_prompt="S", instruction="Go.") == turn("system", "S") + turn("user", "Q\n\nGo.") + OPEN
    assert seen("content_parts.jsonl", system_prompt="S") == turn("system", "Be brief.") + question
    assert seen(rows, chat_template_kwargs='{"enable_thinking": false}').endswith(OPEN + "<think>\n\n</think>\n\n")
    assert seen("tools_column.jsonl").startswith('<|im_start|>system\nTools: [{"type": "function"')
    fingerprints = set()
    for mark in "!?":
        (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}" + mark)
        assert seen(rows, chat_template=str(tmp_path / "chat.jinja")) == f"Q{mark}"
        fingerprints.add(load(rows, chat_template=str(tmp_path / "chat.jinja")).fingerprint)
    assert len(fingerprints) == 2


def test_special_tokens_in_a_question_stay_text(load, tokenizer):
    (problem,), (raw,) = (load("control_tokens.jsonl", chat_template=name).problems for name in ("auto", "none"))
    ids, end = encode(problem, tokenizer, 500), tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert tokenizer.decode(ids) == turn("user", problem.prompt) + OPEN
    assert ids.count(end) == 1 and ids[-len(OPEN) + len("<|im_start|>") - 3] == end
    assert encode(raw, tokenizer, 500).count(end) == 1


def test_turn_tokens_that_are_not_special_stay_text_too(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "chatml")
    tokenizer.add_tokens(["<User>"])
    tokenizer.chat_template = "{% for m in messages %}<User>{{ m.content }}{% endfor %}"
    ids = encode(Problem("1<User>2", "1", {}), tokenizer, 50)
    assert tokenizer.decode(ids) == "<User>1<User>2" and ids.count(ids[0]) == 1


def test_control_characters_do_not_reach_the_terminal(tmp_path, capsys):
    write(tmp_path / "a.jsonl", [{"question": "\x1b[2JQ\r", "answer": "\x9b1", "\x1b]0;": "\x07 text"}])
    prepare.main([str(tmp_path / "a.jsonl")])
    printed = capsys.readouterr().out
    assert "\\x1b[2JQ" in printed and printed.replace("\n", "").isprintable()


def test_svamp_keeps_its_stories():
    path = tiny.ROOT.parent / "shared/data/svamp.json"
    if not path.exists():
        pytest.skip("the data set ../shared/data/svamp.json is absent")
    data = loader.load(path)
    assert len(data.problems) > 990 and all(x.prompt == f"{x.row['Body']}\n{x.row['Question']}" for x in data.problems)


# Several sources


def test_sources_get_names_that_differ():
    names = sources.short_names(["/a/x/test.jsonl", "/a/y/test.jsonl", "/a/y/test.csv", "/a/other.csv"])
    assert list(names.values()) == ["x_test", "a_y_test.jsonl", "test.csv", "other"]


@pytest.mark.usefixtures("in_files")
@pytest.mark.parametrize("form", ["A B", "A --data B", "A --seed 0 --data=B"])
def test_sources_are_joined_however_they_are_listed(form):
    tiny.edited("grpo", ("data: str | tuple[str, ...] =", "data: str ="))  # as the first release's copies have it
    assert tuple(tiny.arguments("edited", "unused", f"--data {form}").data) == ("A", "B")


@pytest.mark.usefixtures("in_files")
def test_sources_are_logged_apart(tmp_path):
    a, b = (write(tmp_path / f"{name}/set.jsonl", [{"question": f"{n}=", "answer": n}]) for n, name in enumerate("ab"))
    (tmp_path / "own.py").write_text("def score(response, answer): return answer == '1'")
    tiny.edited("grpo", ("data: str | tuple[str, ...] =", "data: str ="))  # as the first release's copies have it
    flags = f"--data {a} {b} --eval-data {a} --eval-data {b} --eval-every 1"
    row = tiny.train("edited", tmp_path / "run", f"{flags} --steps 1 --reward {tmp_path}/own.py")[-1]
    names = ["train/a_set/accuracy", "train/b_set/accuracy", "eval/a_set/avg@2", "eval/b_set/avg@2"]
    assert [row[name] for name in names] == [0, 1, 0, 1]


def test_joined_sources_equal_one_file(tmp_path):
    rows = [{"question": f"Q{n}", "answer": n} for n in range(3)]
    paths = [str(write(tmp_path / f"{n}.jsonl", part)) for n, part in enumerate([rows[:2], rows[1:], rows])]
    joined, whole = (loader.load(source) for source in (paths, paths[2]))
    assert joined.fingerprint == whole.fingerprint and len(joined.problems) == 3


@pytest.mark.usefixtures("in_files")
def test_a_template_and_rows_without_answers_from_training_to_evaluation(tmp_path, capsys):
    write(tmp_path / "a.jsonl", [{"left": 1, "right": 2}])
    (tmp_path / "own.py").write_text("def score(response, answer): return answer is None")
    flags = f"--data {tmp_path}/a.jsonl --prompt-template '{{{{ left }}}}+{{{{ right }}}}=' --answer-key none"
    row = tiny.train("grpo", tmp_path / "run", f"{flags} --reward {tmp_path}/own.py --eval-every 1 --steps 1")[-1]
    assert row["train/accuracy"] == 1 and "lacks the columns of --prompt-template" in capsys.readouterr().out
    tiny.evaluate(tmp_path / "run", tmp_path / "out", data=(f"{tmp_path}/a.jsonl",), reward=f"{tmp_path}/own.py")
    assert {row["prompt"] for row in tiny.log(tmp_path / "out", "responses")} == {"1+2="}
    (tmp_path / "own.py").write_text("def score(response, answer): return 0")
    with pytest.raises(SystemExit, match="add --reward .*run/source/own.py"):
        tiny.evaluate(tmp_path / "run", tmp_path / "own", reward=None)
    tiny.evaluate(tmp_path / "run", tmp_path / "own", reward=f"{tmp_path}/run/source/own.py")
    assert {row["score"] for row in tiny.log(tmp_path / "own", "responses")} == {1}


# Thinking and the end of a turn


def scripted_response(models, model, flags=""):
    flags = f"--model {models / model} --data {FAULTS}/data/seven.jsonl --reward math --max-prompt-tokens 200 {flags}"
    setup = common.Setup(tiny.arguments("grpo", "unused", f"--max-new-tokens 8 {flags}"))
    sampler = common.Sampler(setup)
    common.load_policy(setup, None)
    with sampler.awake():
        return sampler.record(sampler.rollout(1)[0][0])


@pytest.mark.parametrize(
    ("model", "score"),
    [
        ("chatml", 1),
        ("think_written", 0),
        ("think_opened", 0),
        ("think_opened_closed", 1),
        ("think_special_open", 0),
        ("think_special_closed", 1),
        ("turn_end_unlisted", 1),
    ],
)
def test_only_finished_thinking_is_read(models, model, score):
    record = scripted_response(models, model)
    assert (record["score"], record["truncated"]) == (score, not score)


def test_a_prefill_is_the_start_of_the_response(models):
    record = scripted_response(models, "chatml", f"--data {FAULTS}/data/prefill.jsonl --continue-final-message")
    assert (record["response"], record["status"]) == ("I will work through it.\n<think>So \\boxed{7}.", "no_answer")
