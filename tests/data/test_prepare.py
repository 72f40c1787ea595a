"""Rows become the right problems, the report accounts for every row, and the model sees the right tokens."""

import csv
import datetime
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import loader
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

import prepare
from plain_rlvr.data.cells import Problem
from plain_rlvr.data.columns import match_columns
from plain_rlvr.data.overlap import repeats
from plain_rlvr.data.prompts import encode
from plain_rlvr.data.rows import RewardNeeds, RowSettings, read_row
from plain_rlvr.settings import PromptArgs

ROOT = Path(__file__).resolve().parents[2]
BOS = 256
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def byte_tokenizer(template=None, adds="$A"):
    """One token per byte, so that lengths can be counted by eye."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(adds, None, [("<s>", BOS), ("</s>", BOS + 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def user(text):
    return [{"role": "user", "content": text}]


def pairs(data):
    return [(problem.prompt, problem.answer) for problem in data.problems]


@pytest.fixture
def load(tmp_path):
    """Load rows, or a file's text, with the given options."""

    def load(content, tokenizer=None, name="rows.jsonl", max_prompt_tokens=100, **options):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text, encoding="utf-8")
        return loader.load(tmp_path / name, tokenizer, max_prompt_tokens=max_prompt_tokens, **options)

    return load


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the data set ../shared/data/{name} is absent")
    return loader.load(path)


# Answers and columns


def test_answers_stay_as_written_and_rows_keep_their_types(load):
    written = ['"007"', '"1/2"', "1e3", "2.50", '"NA"', "1" * 30, "0", "false", '"None"']
    data = load("\n".join(f'{{"question": "Q{text.strip(chr(34))}", "answer": {text}}}' for text in written))
    assert [problem.answer for problem in data.problems] == [text.strip('"') for text in written]
    assert data.problems[3].row == {"question": "Q2.50", "answer": 2.5}
    assert type(data.problems[3].row["answer"]) is float


def test_parquet_rows_are_json_serialisable(tmp_path):
    rows = [{"question": "Q", "answer": 4, "made": datetime.date(2024, 1, 2), "numbers": [1, 3]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    [problem] = loader.load(tmp_path / "a.parquet").problems
    assert problem == Problem("Q", "4", {**rows[0], "made": "2024-01-02"})


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Q", "answer": "2 + 2 = 4\n#### 4"}, "4"),
        ({"question": "Q", "answer": "#### Step one\nAdd"}, "#### Step one\nAdd"),
        ({"problem": "Q", "solution": "So \\boxed{5}.", "answer": "4"}, "4"),
        ({"problem": "Q", "solution": "\\boxed{1}, or \\boxed{\\{\\frac{1}{2}}."}, "\\{\\frac{1}{2}"),
        ({" PROBLEM ": " Q ", "Ground Truth": " 4 "}, "4"),
        ({"Prompt": "Q", "rewardModel": {"Ground_Truth": 4}}, "4"),
        ({"prompt": "Q", "reward_model.ground_truth": 4}, "4"),
        ({"input": "Q", "target": ["4"]}, "4"),
        ({"question": "Q", "answer": [1, 2]}, "[1, 2]"),
        ({"question": "Q", "answer": "{1, 2}"}, "{1, 2}"),
        ({"question": "Q", "answer": {"target": 24, "with": [1.5, None]}}, {"target": 24, "with": [1.5, None]}),
        ({"question": "Q", "answer": '{"inputs": ["1"], "outputs": ["2"]}'}, {"inputs": ["1"], "outputs": ["2"]}),
    ],
)
def test_usual_columns(load, row, answer):
    assert pairs(load([row])) == [("Q", answer)]


@pytest.mark.parametrize(
    "answer",
    [
        '{"row": "#..####.#"}',
        '{"row": "a #### b"}',
        '["a #### b", "c"]',
        "{'row': 'a #### b'}",
        'It is {"row": "\\" #### b"}',
        "..####..",
        "####",
        "#####  5",
        "ID-####-7",
        "S..#\n####\n#..E",
        "#..# #### #..#",
    ],
)
def test_hashes_that_mark_no_answer_stay(load, answer):
    assert pairs(load([{"question": "Q", "answer": answer}])) == [("Q", answer)]


@pytest.mark.parametrize("final", ["18", "..####..", '{"row": "a #### b"}', "C#"])
@pytest.mark.parametrize("work", ["", "So ", 'She said: "5, \'tis #### so".\n', 'A board, 5" long, "\n'])
def test_a_free_standing_mark_gives_the_answer(load, work, final):
    assert pairs(load([{"question": "Q", "answer": f"{work}#### {final}"}])) == [("Q", final)]


@pytest.mark.parametrize(
    ("row", "answer_key"),
    [
        ({"question": "Q", "gold": ""}, "gold"),
        ({"question": "Q", "input_output": '{"inputs": ['}, None),
        ({"question": "Q", "input_output": '{"inputs": ['}, "input_output"),
        ({"question": "Q", "test": "assert f("}, None),
        ({"question_content": "Q", "public_test_cases": "[]"}, None),
    ],
)
def test_a_row_without_a_usable_answer_is_kept_if_none_is_needed(row, answer_key):
    settings = RowSettings(PromptArgs(), RewardNeeds(needs_answer=False), None)
    problem, _ = read_row(row, match_columns(list(row), None, answer_key, False, set()), settings, False)
    assert (problem.prompt, problem.answer) == ("Q", None)


def test_keys_name_columns_and_only_evaluation_falls_back(load):
    keys = {"prompt_key": "TASK.text", "answer_key": "gold.1"}
    rows = [{"question": "other", "task": {"text": "Q"}, "gold": [3, 4]}]
    assert pairs(load(rows, **keys)) == pairs(load(rows, is_evaluation=True, **keys)) == [("Q", "4")]
    usual = [{"question": "Q", "answer": "4"}]
    assert pairs(load(usual, is_evaluation=True, **keys)) == [("Q", "4")]
    with pytest.raises(SystemExit, match="column 'TASK.text' is missing.*'question', 'answer'.*--prompt-key"):
        load(usual, **keys)


def test_a_key_finds_the_header_below_a_title(load):
    data = load("Quiz;\nFrage;Lösung\nQ;2,50\n", name="a.csv", prompt_key="frage", answer_key="lösung")
    assert pairs(data) == [("Q", "2,50")]
    assert "decimal comma" in data.report


def test_nested_cells_that_pandas_wrote_to_csv(tmp_path):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["", "prompt", "reward_model"], [0, user("Q"), {"ground_truth": "007"}]])
    assert pairs(loader.load(tmp_path / "a.csv")) == [(user("Q"), "007")]


def test_only_bare_questions_get_the_instruction(load):
    rows = [{"prompt": "Q", "answer": 1}, {"prompt": user("R "), "answer": 2}]
    assert pairs(load(rows, instruction="Box it.")) == [("Q\n\nBox it.", "1"), (user("R "), "2")]


def test_a_worked_reply_is_not_shown_to_the_model(load):
    data = load([{"messages": [*user("Q"), {"role": "assistant", "content": "4"}], "answer": "4"}])
    assert pairs(data) == [(user("Q"), "4")]
    assert "final assistant messages, removed: 1" in data.report


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no usable rows: it is empty"),
        ([{"question": "Q", "outcome": 1}], "answer column is missing.*'outcome'.*--answer-key"),
        ([{"problem": "Q", "answer": None, "solution": "text"}], "answer column is missing or empty"),
        ([{"question": "Q", "Answer": 1, "ANSWER": 2}], "line 1: the columns 'Answer' and 'ANSWER'"),
        ([{"question": ["Q", "R"], "answer": 1}], "line 1: the prompt is neither text nor"),
        ([{"prompt": '[{"role": "user", "content": "Q', "answer": 1}], "line 1: .*messages, but is not valid JSON"),
        ([{"question": "Q\ud83d", "answer": 1}], "line 1: .*broken character"),
        ([{"question": "Q" * 200, "answer": 1}], "no usable rows.*raise --max-prompt-tokens"),
    ],
)
def test_mistakes_are_named(load, rows, message):
    with pytest.raises(SystemExit, match=f"^error: --data .*rows.jsonl: .*{message}"):
        load(rows, byte_tokenizer())


# The report


def test_the_report_accounts_for_every_row(load):
    cells = [("A", 1), ("B", 2), ("A", 1), ("A", "1"), ("B", 3), ("B", "3"), ("C", None), ("D", " "), ("", 5)]
    cells += [("E", float("nan")), ("F" * 100, 6)]
    data = load([{"question": question, "answer": answer} for question, answer in cells], byte_tokenizer())
    assert pairs(data) == [("A", "1"), ("B", "2"), ("B", "3")]
    assert data.report.split("rows.jsonl: ")[1].split("\n  ") == [
        "3 problems from 11 rows",
        "prompt from question; answer from answer",
        "repeated rows, merged: 3 (first: line 3)",
        "rows with no prompt, dropped: 1 (first: line 9)",
        "rows with no answer, dropped: 3 (first: line 7)",
        "prompts over --max-prompt-tokens 100, dropped: 1 (first: line 11)",
        "prompts repeated with a different answer, kept with each answer: 1 (first: line 5)",
    ]


def test_the_report_has_a_note_for_every_file_that_needs_one(tmp_path, capsys, caplog):
    for number in range(10):
        (tmp_path / f"{number}.csv").write_text("Title\n" * (number + 1) + f"question,answer\nQ{number},1\n")
    (tmp_path / "empty.csv").touch()
    assert loader.load(tmp_path).report.count("lines above it were skipped") == 10
    assert not capsys.readouterr().err and not caplog.records


def test_the_fingerprint_follows_the_problems_and_not_the_file(load):
    rows = [{"question": "A", "answer": 1}, {"question": "B", "answer": "2"}]
    clean = load(rows).fingerprint
    assert load("\ufeffQuiz\r\nProblem;ANSWER\r\nA ;1\r\n;\r\nB;2\r\nA;1\r\n", name="a.csv").fingerprint == clean
    changed = [load(rows[::-1]), load([rows[0], {"question": "B", "answer": "3"}]), load(rows, instruction="Go.")]
    assert clean not in [data.fingerprint for data in changed]


def test_a_large_set_reads_back_from_its_temporary_file(load):
    problems = load([{"question": f"Q{n}", "answer": n} for n in range(300)]).problems
    assert [problem.answer for problem in problems] == [str(n) for n in range(300)]
    assert [problem.prompt for problem in (problems[-1], *problems[5:7])] == ["Q299", "Q5", "Q6"]


def test_problems_that_are_left_out_give_their_ids_to_the_next(load):
    problems = load([{"question": f"Q{n}", "answer": n} for n in range(4)]).problems
    problems.leave_out({0, 2})
    assert [(problem.id, problem.prompt) for problem in problems] == [(0, "Q1"), (1, "Q3")]


def test_overlap_sees_through_instructions(load):
    questions = {"How many legs have 3 cats?": 12, "What is 2 + 3?": 5, "Name the least prime over 20.": 23}
    wrapped = [
        {"prompt": user(f"Solve this problem step by step.\n\n{text}\n\nEnd with an Answer: line."), "answer": answer}
        for text, answer in {**questions, "What is 12 + 3 - 10?": 5}.items()
    ]
    held_out = {"how many legs  have 3 cats?": "012", "What is 2 + 3?": 5, "What is 12 + 3?": 15, "What is 1 + 4?": 5}
    bare = [{"question": text, "answer": answer} for text, answer in held_out.items()]
    train, evaluation = load(wrapped), load(bare, instruction="Put the final answer in a box.")
    assert repeats(train.problems, evaluation.problems) == repeats(evaluation.problems, train.problems) == {0, 1}
    assert repeats(train.problems, load(bare[:1]).problems) == {0}
    assert repeats(evaluation.problems, evaluation.problems) == {0, 1, 2, 3}


def problem_set(cells):
    return [Problem(question, answer, {}) for question, answer in cells]


def test_overlap_equals_a_comparison_of_every_pair():
    rng = random.Random(0)
    for _ in range(50):
        train, held_out = (
            [(" ".join(rng.choices("abcde", k=rng.randint(1, 9))), rng.choice("AB")) for _ in range(20)] for _ in "12"
        )
        train = list(dict(train).items())
        expected = {
            place
            for place, (q, a) in enumerate(train)
            if any(q == r or (a == b and (q in r or r in q)) for r, b in held_out)
        }
        assert repeats(problem_set(train), problem_set(held_out)) == expected


@pytest.mark.parametrize("form", ["Which is {} + {}? A. one B. two C. three D. four", "Guess my number."])
def test_overlap_takes_linear_time_when_answers_are_few(form):
    def seconds(size):
        rng = random.Random(0)
        sets = [problem_set((form.format(*rng.sample(range(999), 2)), "A") for _ in range(size)) for _ in "12"]
        began = time.process_time()
        repeats(*sets)
        return time.process_time() - began

    assert seconds(6000) < 100 * seconds(200)  # linear is 30 times, and quadratic 900


# Tokens


@pytest.mark.parametrize(
    ("template", "adds", "prompt", "seen"),
    [
        (TEMPLATE, "$A", "Q", "[user]Q>"),
        (TEMPLATE, "<s> $A", "Q", "<s>[user]Q>"),
        ("{{ bos_token }}" + TEMPLATE, "<s> $A", user("Q"), "<s>[user]Q>"),
        ("{{ bos_token }}" + TEMPLATE, "$A", user("Q"), "<s>[user]Q>"),
        (None, "$A", "Q", "Q\n"),
        (None, "<s> $A </s>", user("Q"), "<s>Q\n"),
        (None, "<s> $A", "<s>Q", "<s>Q\n"),
        (None, "$A", [{"role": "system", "content": "S"}, *user("Q")], "System: S\n\nUser: Q\n\nAssistant:"),
    ],
)
def test_the_model_sees_its_template_and_one_bos(template, adds, prompt, seen):
    tokenizer = byte_tokenizer(template, adds)
    assert tokenizer.decode(encode(Problem(prompt, "1", {}), tokenizer, 100)) == seen


def test_the_limit_counts_template_instruction_and_bytes(load):
    tokenizer = byte_tokenizer(TEMPLATE, "<s> $A")
    rows = [{"question": "é" * size, "answer": size} for size in range(1, 30)]
    data = load(rows, tokenizer, max_prompt_tokens=41, instruction="Go.")
    assert len(data.problems) == (41 - 1 - len("[user]\n\nGo.>")) // 2


def test_cut_keeps_the_bos_and_the_end(load):
    tokenizer = byte_tokenizer(TEMPLATE, "<s> $A")
    data = load([{"question": "x" * 5000 + "end", "answer": 1}], tokenizer, max_prompt_tokens=6, long_prompts="cut")
    assert "truncated on the left: 1" in data.report
    assert tokenizer.decode(encode(data.problems[0], tokenizer, 6)) == "<s>xend>"


def test_a_template_that_refuses_the_messages_is_named(load):
    with pytest.raises(SystemExit, match="chat template.*No users"):
        load([{"question": "Q", "answer": 1}], byte_tokenizer("{{ raise_exception('No users') }}"))


# Code

CALLS = {"fn_name": "double", "inputs": [[1.5]], "outputs": [3.0]}
STDIN = {"inputs": ["1\n"], "outputs": ["2\n"]}
MIXED = [
    (
        {"text": "Q", "test_list": ["assert f(1)"], "test_setup_code": "import math", "code": "def f(x): ..."},
        ("Q\n\nassert f(1)", {"asserts": ["assert f(1)"], "setup": "import math"}),
    ),
    (
        {"prompt": "def f():\n", "test": "def check(f): ...", "entry_point": "f"},
        ("def f():", {"test": "def check(f): ...", "entry_point": "f", "setup": "def f():\n"}),
    ),
    (
        {"question": "Q", "input_output": json.dumps(CALLS), "starter_code": ""},
        ("Q\n\nWrite a function named `double`.", CALLS),
    ),
    (
        {"question": "Q", "input_output": json.dumps(CALLS), "starter_code": "def double(x):\n"},
        ("Q\n\nStart from this code:\n```python\ndef double(x):\n```", CALLS),
    ),
    (
        {"question": "Q", "input_output": json.dumps(STDIN)},
        ("Q\n\nRead from standard input and write to standard output.", STDIN),
    ),
    ({"question": "Q", "answer": "4"}, ("Q", "4")),
]


@pytest.mark.parametrize("every_column", [False, True])
def test_one_file_may_mix_math_and_every_form_of_code(load, every_column):
    blank = dict.fromkeys(name for row, _ in MIXED for name in row) if every_column else {}
    rows = [blank | row for row, _ in MIXED] + [{"question": "No tests", "input_output": '{"inputs": []}'}]
    data = load([*rows, {"question": "Broken tests", "input_output": '{"inputs": ['}])
    assert pairs(data) == [pair for _, pair in MIXED]
    assert "rows with no answer, dropped: 2" in data.report


# Published data


@pytest.mark.parametrize(
    ("name", "count", "first_answer"),
    [
        ("gsm8k_test.jsonl", 1319, "18"),
        ("math500.jsonl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("dapo_math_2k.parquet", 1979, "34"),  # 22 prompts repeat, one of them with another answer
        ("aime2024_verl.parquet", 30, "204"),
    ],
)
def test_published_math_sets(name, count, first_answer):
    data = shared(name)
    assert (*data.sources, len(data.problems), data.problems[0].answer) == (Path(name).stem, count, first_answer)


def test_published_code_sets():
    sets = [
        shared(name).problems for name in ["mbpp_sanitized.json", "humaneval.jsonl", "apps_solved.jsonl", "apps_raw"]
    ]
    assert [len(problems) for problems in sets] == [399, 164, 30, 5]
    mbpp, humaneval, solved, raw = sets
    for problem in mbpp:
        assert problem.answer == {"asserts": problem.row["test_list"], "setup": "\n".join(problem.row["test_imports"])}
        assert problem.prompt.count(problem.row["test_list"][0].strip()) == 1
    assert all(problem.answer["setup"] == problem.row["prompt"] for problem in humaneval)
    assert all(isinstance(output, str) for problem in solved for output in problem.answer["outputs"])
    assert all(problem.answer.get("fn_name", "standard input") in problem.prompt for problem in raw)


def test_the_built_in_word_problems_are_held_out():
    train, test = (loader.load(f"word-problems:{split}") for split in ["train", "test"])
    assert not repeats(train.problems, test.problems)


# Command line


def test_the_command_writes_a_clean_copy_without_heavy_imports(load, tmp_path):
    original = load([row for row, _ in MIXED] * 2)
    command = [sys.executable, "-X", "importtime", ROOT / "scripts" / "prepare.py", "rows.jsonl", "--out", "c.jsonl"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "6 problems from 12 rows" in result.stdout
    assert "assert f(1)" in result.stdout
    assert not any(package in result.stderr for package in ["torch", "transformers", "datasets"])
    assert loader.load(tmp_path / "c.jsonl").fingerprint == original.fingerprint


def test_the_command_shows_the_prompt_as_the_model_sees_it(load, tmp_path, capsys):
    load([{"question": "Q", "answer": 1}])
    byte_tokenizer(TEMPLATE).save_pretrained(tmp_path / "model")
    prepare.main([str(tmp_path / "rows.jsonl"), "--model", str(tmp_path / "model")])
    assert "[user]Q>" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--out .*writable"):
        prepare.main([str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "missing" / "c.jsonl")])


@pytest.mark.parametrize(
    "words",
    [
        "data/train.jsonl --out ./data/../data/train.jsonl",
        "data --out data/train.jsonl",
        "data --out data/test.jsonl",
        "data:train --out data/train.jsonl",
        "~/data --out data/train.jsonl",
        "data/test.jsonl --data data/train.jsonl --out soft.jsonl",
        "hard.jsonl --out data/train.jsonl",
        "data --out hard.jsonl",
        "links --out data/train.jsonl",
        "data --prompt-template own.jinja --out own.jinja",
    ],
)
def test_the_command_never_overwrites_what_it_reads(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("data", "links"):
        Path(folder).mkdir()
    for name in ("data/train.jsonl", "data/test.jsonl"):
        Path(name).write_text('{"question": "Q", "answer": 1}')
    Path("own.jinja").write_text("{{ question }}")
    Path("hard.jsonl").hardlink_to("data/train.jsonl")
    for name in ("soft.jsonl", "links/a.jsonl"):
        Path(name).symlink_to(tmp_path / "data/train.jsonl")
    with pytest.raises(SystemExit, match="would overwrite"):
        prepare.main(words.split())
    for _ in range(2):
        prepare.main([*words.split()[:-1], "clean.jsonl"])
