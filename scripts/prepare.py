"""Turn any data file, folder or Hub id into clean problems, and report what was merged or left out.

    python scripts/prepare.py openai/gsm8k:test --model HuggingFaceTB/SmolLM2-135M-Instruct

read_rows.py knows the file formats. This file knows what the columns mean. The manual is docs/data.md.
"""

import argparse
import array
import ast
import functools
import hashlib
import io
import itertools
import json
import marshal
import math
import os
import re
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NoReturn

import read_rows
from read_rows import Row, Source, fold

Prompt = str | list[dict[str, str]]
Answer = str | dict[str, Any]

# In order of preference. Vague names often mean something else, so they count only where no clear one is present.
_PROMPT_NAMES = ["prompt", "question", "problem", "query", "problem_statement", "messages"]
_VAGUE_PROMPT_NAMES = ["instruction", "description", "text", "input", "questions", "problems", "task"]
_ANSWER_NAMES = ["answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer"]
_VAGUE_ANSWER_NAMES = ["correct_answer", "target", "label", "gold", "reference", "answers", "solution", "output"]
_CODE_NAMES = ["test_list", "test_imports", "test_setup_code", "test", "entry_point", "input_output", "starter_code"]

_MEMORY_BYTES = 128_000_000
_SPREADSHEET_DAMAGE = re.compile(r"-?\d+,\d\d|-?0,\d+|\d\.\d+E\+\d\d|\d\d?-[A-Z][a-z]{2}|#[A-Z/0]+[!?]|#N/A")
_FINDINGS = {
    "repeated": "repeated rows, merged",
    "no prompt": "rows with no prompt, dropped",
    "no answer": "rows with no answer, dropped",
    "drop": "prompts over --max-prompt-tokens {limit}, dropped",
    "cut": "prompts over --max-prompt-tokens {limit}, cut from the left",
    "conflict": "prompts repeated with a different answer, kept with each answer",
    "reply": "final assistant messages, removed",
    "suspect": "answers that look like a decimal comma or a spreadsheet's date or error, kept as written",
}


@dataclass
class Problem:
    prompt: Prompt
    """A bare question with the instruction appended, or chat messages."""
    answer: Answer
    """The reference as written, or a dict of code tests."""
    row: Row
    """The data row, in JSON's types."""


@dataclass
class Problems:
    name: str
    """Short, for metric keys."""
    problems: Sequence[Problem]
    """In file order."""
    report: str
    fingerprint: str
    """A hash of the prompts and answers, whatever the format they came in."""


# Loading


def load(
    source: str,
    tokenizer: Any,
    *,
    max_prompt_tokens: int,
    instruction: str = "",
    prompt_key: str | None = None,
    answer_key: str | None = None,
    long_prompts: Literal["drop", "cut"] = "drop",
    flag: str = "--data",
) -> Problems:
    """Read the distinct, usable problems of `source`. With no tokenizer, lengths are not checked.

    `flag` is named in errors. `--eval-data` also prefers a test split, and ignores a key that the set lacks.
    """
    names = _PROMPT_NAMES + _VAGUE_PROMPT_NAMES + _ANSWER_NAMES + _VAGUE_ANSWER_NAMES + _CODE_NAMES
    names += [key for key in (prompt_key, answer_key) if key]
    header_names = {fold(spelling) for name in names for spelling in (name, name.split(".")[0])}
    tally = _Tally()
    origin = Source(source, flag, header_names, on_repeat=tally.add_unread_repeat)
    rows = read_rows.read(origin)
    if origin.is_evaluation:
        head = list(itertools.islice(rows, 100))
        prompt_key, answer_key = _if_present(prompt_key, head), _if_present(answer_key, head)
        rows = itertools.chain(head, rows)

    problems = _StoredProblems()
    fingerprint = hashlib.sha256()
    is_long = _length_check(tokenizer, max_prompt_tokens)
    parsed = _parse(origin, rows, prompt_key, answer_key, instruction, tally)
    for place, identity, problem in _distinct(parsed, tally):
        if is_long(problem.prompt):
            tally.add(long_prompts, place)
            if long_prompts == "drop":
                continue
        if isinstance(problem.answer, str) and _SPREADSHEET_DAMAGE.fullmatch(problem.answer):
            tally.add("suspect", f"{place}: {problem.answer}")
        problems.append(problem)
        fingerprint.update(identity)

    findings = tally.findings(max_prompt_tokens)
    if not problems:
        _refuse_empty(origin, tally, findings, prompt_key, answer_key)
    columns = "; ".join(f"{role} from {', '.join(used)}" for role, used in tally.columns_used.items())
    lines = [f"{source}: {len(problems):,} problems from {tally.rows:,} rows", columns, *origin.notes[:5], *findings]
    return Problems(read_rows.short_name(source), problems, "\n  ".join(lines), fingerprint.hexdigest()[:16])


@dataclass
class _Tally:
    """What the report needs. Dicts with None values are sets that keep their order."""

    rows: int = 0
    columns_seen: dict[str, None] = field(default_factory=dict)
    columns_used: dict[str, dict[str, None]] = field(default_factory=lambda: {"prompt": {}, "answer": {}})
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_FINDINGS, 0))
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, finding: str, place: str) -> None:
        self.counts[finding] += 1
        self.first_places.setdefault(finding, place)

    def add_unread_repeat(self, place: str) -> None:
        self.rows += 1
        self.add("repeated", place)

    def findings(self, limit: int) -> list[str]:
        return [
            f"{text.format(limit=limit)}: {self.counts[finding]:,} (first: {self.first_places[finding]})"
            for finding, text in _FINDINGS.items()
            if self.counts[finding]
        ]


class _StoredProblems(Sequence[Problem]):
    """A list of problems held as bytes, which move to a temporary file when large. As dicts they take 2 kB each."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._offsets = array.array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, problem: Problem) -> None:
        """Add a problem. All are added before any is read."""
        parts = [problem.prompt, problem.answer, problem.row]
        try:
            packed = marshal.dumps(parts)
        except ValueError:  # Converting is slow, so only rows with other than built-in types pay for it here.
            packed = marshal.dumps(_to_json_types(parts))
        try:
            self._file.write(packed)
        except OSError as error:
            raise SystemExit(
                f"error: cannot hold the problems in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with more room"
            ) from None
        self._offsets.append(self._offsets[-1] + len(packed))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[each] for each in selected]
        self._file.seek(self._offsets[selected])
        prompt, answer, row = marshal.loads(self._file.read(self._offsets[selected + 1] - self._offsets[selected]))
        return Problem(prompt, answer, _to_json_types(row))


def _parse(
    source: Source,
    rows: read_rows.Rows,
    prompt_key: str | None,
    answer_key: str | None,
    instruction: str,
    tally: _Tally,
) -> Iterator[tuple[str, Problem]]:
    """Yield a problem for each row that has a prompt and an answer. Each row may have columns of its own."""

    @functools.lru_cache(maxsize=1024)
    def columns_for(names: tuple[str, ...]) -> _Columns:
        columns = _match_columns(names, prompt_key, answer_key)
        tally.columns_seen.update(dict.fromkeys(names))
        return columns

    for place, row in rows:
        tally.rows += 1
        try:
            columns = columns_for(tuple(row))
            prompt_column, value = _first_filled(row, columns.prompt)
            answer_column, reference = _first_filled(row, columns.answer)
            prompt, answer = _as_prompt(value), _as_answer(reference, answer_column)
            if not answer and columns.code:
                prompt, answer, answer_column = _code_problem(prompt, value, row, columns.code)
        except (ValueError, RecursionError) as error:
            source.fail(f"{place}: {error}", "mend it, or name other columns with --prompt-key and --answer-key")
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            # In fine-tuning data this is the worked solution, which would give the answer away.
            prompt = prompt[:-1]
            tally.add("reply", place)
        elif isinstance(prompt, str) and prompt and not prompt.endswith(instruction):
            prompt = f"{prompt}\n\n{instruction}"
        if prompt:
            tally.columns_used["prompt"][prompt_column] = None
        if answer:
            tally.columns_used["answer"][answer_column] = None
        if prompt and answer:
            yield place, Problem(prompt, answer, row)
        else:
            tally.add("no answer" if prompt else "no prompt", place)


def _distinct(problems: Iterable[tuple[str, Problem]], tally: _Tally) -> Iterator[tuple[str, bytes, Problem]]:
    """Yield the first problem with each prompt and answer, and bytes that identify the pair."""
    first_answers: dict[bytes, bytes] = {}
    conflicting: set[bytes] = set()
    for place, problem in problems:
        prompt, answer = _key(problem.prompt), _key(problem.answer)
        if prompt not in first_answers:
            first_answers[prompt] = answer
        elif answer == first_answers[prompt] or prompt + answer in conflicting:
            tally.add("repeated", place)
            continue
        else:
            conflicting.add(prompt + answer)
            tally.add("conflict", place)
        yield place, prompt + answer, problem


def _key(value: Prompt | Answer) -> bytes:
    """Return a short stand-in for a prompt or answer: its hash, unless it is shorter than that itself."""
    if isinstance(value, list):
        value = "".join([f"\0{message['role']}\0{message['content']}" for message in value])
    elif isinstance(value, dict):
        value = json.dumps(value, sort_keys=True)
    text = value.encode()
    return text + b"\0" if len(text) < 15 else hashlib.sha256(text).digest()[:15]


def _refuse_empty(
    source: Source, tally: _Tally, findings: list[str], prompt_key: str | None, answer_key: str | None
) -> NoReturn:
    """Stop with the reason why no problem is left."""
    if not tally.rows:
        source.fail("has no usable rows: it is empty", "give a file with a question and an answer in each row")
    columns = ", ".join(repr(name[:30]) for name in itertools.islice(tally.columns_seen, 20))
    for role, key in [("prompt", prompt_key), ("answer", answer_key)]:
        if not tally.columns_used[role]:
            wanted = f"column {key!r}" if key else f"the {role} column"
            source.fail(
                f"has no usable rows: {wanted} is missing or empty (the columns are {columns})",
                f"name the right one with --{role}-key",
            )
    mend = "raise --max-prompt-tokens" if tally.counts["drop"] else "give each row both a prompt and an answer"
    source.fail(f"has no usable rows: {'; '.join(findings)}", mend)


# Columns


@dataclass
class _Columns:
    """Where to look in a row. Each path, under its dotted name, is a column followed by the keys inside it."""

    prompt: dict[str, list[str]]
    answer: dict[str, list[str]]
    code: dict[str, str]
    """The row's own spelling of each column that code data sets use; empty if the row has no tests."""


def _match_columns(names: Sequence[str], prompt_key: str | None, answer_key: str | None) -> _Columns:
    """Decide which of a row's columns may hold its prompt, answer and tests."""
    code = {wanted: name for wanted in _CODE_NAMES for name in names if fold(name) == fold(wanted)}
    if not ("test_list" in code or "input_output" in code or {"test", "entry_point"} <= code.keys()):
        code = {}

    if prompt_key:
        prompt = _paths(names, [prompt_key])
    elif code:
        # In MBPP, `instruction` is the prompt with the function's name added.
        prompt = _paths(names, ["instruction", *_PROMPT_NAMES, *_VAGUE_PROMPT_NAMES])
    else:
        prompt = _paths(names, _PROMPT_NAMES) or _paths(names, _VAGUE_PROMPT_NAMES, limit=1)

    if answer_key and any(fold(answer_key) == fold(name) for name in code):
        return _Columns(prompt, {}, code)
    if answer_key:
        return _Columns(prompt, _paths(names, [answer_key]), {})
    answer = _paths(names, _ANSWER_NAMES)
    if not answer and not code:
        answer = _paths(names, _VAGUE_ANSWER_NAMES, limit=1)
    return _Columns(prompt, answer, code)


def _paths(names: Sequence[str], keys: Iterable[str], limit: int | None = None) -> dict[str, list[str]]:
    """Find each dotted key among the column names: whole, as a flattened table has it, else by its first part."""
    paths = []
    for key in keys:
        for column, *inner in ([key], key.split(".")):
            matches = [column] if column in names else [name for name in names if fold(name) == fold(column)]
            if len(matches) > 1:
                raise ValueError(f"the columns {matches[0]!r} and {matches[1]!r} could both be {key!r}")
            if matches:
                paths.append([matches[0], *inner])
                break
    return {".".join(path): path for path in paths[:limit]}


def _if_present(key: str | None, rows: list[tuple[str, Row]]) -> str | None:
    """Return `key` if any of the rows has a value there."""
    found = key and any(_follow(row, [key]) is not None or _follow(row, key.split(".")) is not None for _, row in rows)
    return key if found else None


def _first_filled(row: Row, paths: dict[str, list[str]]) -> tuple[str, Any]:
    """Return the dotted name and value of the first path that leads to something."""
    for name, path in paths.items():
        value = _follow(row, path)
        if value is not None and value != "":
            return name, value
    return "", None


def _follow(value: Any, path: list[str]) -> Any:
    for key in path:
        try:
            value = value[key]
        except (KeyError, TypeError):
            value = _loose_item(_from_text(value), key)
    return value


def _loose_item(value: Any, key: str) -> Any:
    """Return a dict's item under another spelling of `key`, or a list's item by its number."""
    if isinstance(value, dict):
        return next((item for name, item in value.items() if fold(str(name)) == fold(key)), None)
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    return None


def _from_text(value: Any) -> Any:
    """Return the list or dict that a cell holds as JSON, or as pandas writes it to CSV, else the cell unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (read_rows.parse_json, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


# Prompts and answers


def _as_prompt(value: Any) -> Prompt:
    """Return a cell as a question or as chat messages; empty if there is none."""
    if isinstance(value, str) and value.startswith("[") and "role" in value:
        value = _from_text(value)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return _as_text(value)
    messages = []
    has_text = False
    for message in value:
        try:
            role, content = message["role"].strip().lower(), _checked(message.get("content") or "")
        except (KeyError, TypeError, AttributeError):
            raise ValueError('the prompt is neither text nor a list of {"role": ..., "content": text}') from None
        messages.append({**message, "role": role, "content": content})
        has_text = has_text or (role != "system" and bool(content.strip()))
    return messages if has_text else ""


def _as_answer(value: Any, column: str) -> Answer:
    """Return a cell as the reference's text or as a dict; empty if there is none."""
    if isinstance(value, dict):
        return _to_json_types(value)
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], str):
            return _as_answer(value[0], column)
        return json.dumps(_to_json_types(value), ensure_ascii=False) if value else ""
    text = _as_text(value)
    if text.startswith("{") and re.search(r"""["'](inputs|asserts|test)["']""", text):
        tests = _from_text(text)
        return _to_json_types(tests) if isinstance(tests, dict) else text
    if "####" in text:
        final = text.rpartition("####")[2].strip()
        if "\n" not in final:  # More lines after it would make it a Markdown heading.
            return final
    return _last_box(text) if column.lower() == "solution" else text


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return _checked(value).replace("\r\n", "\n").strip("\0").strip()
    if isinstance(value, bytes):
        return _as_text(value.decode())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _checked(text: str) -> str:
    """Refuse half of a surrogate pair, which JSON can spell and a tokenizer cannot read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds the broken character {text[error.start]!a}") from None
    return text


def _last_box(solution: str) -> str:
    """Return what a worked solution's last \\boxed{} holds, or all of it if there is none."""
    _, box, rest = solution.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return solution


def _to_json_types(value: Any) -> Any:
    """Copy a value with JSON's types only. Dates, bytes and the like become text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    return float(value) if isinstance(value, float | Decimal) else str(value)


# Code problems


def _code_problem(prompt: Prompt, written: Any, row: Row, columns: dict[str, str]) -> tuple[Prompt, Answer, str]:
    """Return a prompt that says how the program is called, its tests, and the column they came from."""
    cells = {name: row[column] for name, column in columns.items() if row[column]}
    if "test" in cells and "entry_point" in cells:
        setup = written if isinstance(written, str) else ""
        return prompt, {"test": cells["test"], "entry_point": cells["entry_point"], "setup": setup}, columns["test"]
    column = "test_list" if "test_list" in cells else "input_output"
    tests = _to_json_types(_from_text(cells.get(column)))
    if not tests or isinstance(tests, str):  # Text that does not parse costs its row, not the data set.
        return prompt, "", ""
    starter_code = _as_text(cells.get("starter_code"))
    answer: dict[str, Any]
    if isinstance(tests, dict):
        answer, hint = tests, _calling_hint(tests.get("fn_name"), starter_code)
    elif isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        imports = _from_text(cells.get("test_imports", []))
        setup = "\n".join(imports) if isinstance(imports, list) else str(imports)
        answer, hint = {"asserts": tests, "setup": f"{setup}\n{cells.get('test_setup_code', '')}".strip()}, tests[0]
    elif isinstance(tests, list) and all(isinstance(test, dict) and {"input", "output"} <= set(test) for test in tests):
        answer = {"inputs": [test["input"] for test in tests], "outputs": [_only(test["output"]) for test in tests]}
        # Starter code marks a function problem whose arguments were flattened to lines of input.
        hint = _calling_hint(None, "") + (" Each argument is on a line of its own." if starter_code else "")
    else:
        raise ValueError(f"the column {columns[column]!r} holds neither asserts nor inputs and outputs")
    if isinstance(prompt, str) and prompt and hint.strip() not in prompt:
        prompt = f"{prompt}\n\n{hint}"
    return prompt, answer if answer.get("inputs") or answer.get("asserts") else "", columns[column]


def _calling_hint(function: str | None, starter_code: str) -> str:
    hints = []
    if starter_code:
        hints.append(f"Start from this code:\n```python\n{starter_code}\n```")
    if not function:
        hints.append("Read from standard input and write to standard output.")
    elif function not in starter_code:
        hints.append(f"Write a function named `{function}`.")
    return "\n".join(hints)


def _only(output: Any) -> Any:
    return output[0] if isinstance(output, list) and len(output) == 1 else output


# Tokens


def encode(problem: Problem, tokenizer: Any, max_prompt_tokens: int) -> list[int]:
    """Return the ids that the model sees. A prompt over the limit is cut from the left, and keeps its BOS."""
    ids = _token_ids(problem.prompt, tokenizer, max_prompt_tokens)
    if len(ids) <= max_prompt_tokens:
        return ids
    bos = ids[:1] if ids[0] == tokenizer.bos_token_id else []
    return bos + ids[len(ids) - max_prompt_tokens + len(bos) :]


def _token_ids(prompt: Prompt, tokenizer: Any, limit: int) -> list[int]:
    """Tokenise a prompt. Far beyond `limit`, its start may be left out, which spares minutes on a huge one."""
    text = _render(prompt, tokenizer)
    tail = text[-100 * (limit + 1) :]
    ids = tokenizer.encode(tail, add_special_tokens=False, verbose=False)
    if tail != text and len(ids) <= limit:
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # A BOS may come from the template, the tokenizer or the data, or from several of them.
    bos = tokenizer.bos_token_id
    if bos is not None and (text.startswith(tokenizer.bos_token) or tokenizer.encode("a")[:1] == [bos]):
        return [bos, *itertools.dropwhile(lambda token: token == bos, ids)]
    return ids


def _messages(prompt: Prompt) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _render(prompt: Prompt, tokenizer: Any) -> str:
    """Apply the chat template. With none, a lone question stays plain text and a dialogue gets role labels."""
    messages = _messages(prompt)
    if getattr(tokenizer, "chat_template", None):
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise SystemExit(
                f"error: the chat template of --model refuses a prompt with the roles {roles} ({error}); "
                "change those messages in the data"
            ) from None
    if len(messages) == 1:
        return messages[0]["content"] + "\n"
    return "".join(f"{message['role'].capitalize()}: {message['content']}\n\n" for message in messages) + "Assistant:"


def _length_check(tokenizer: Any, limit: int) -> Callable[[Prompt], bool]:
    """Return a test for prompts over the limit. A token is at least a byte, so short ones need no tokenising."""

    @functools.cache
    def template_tokens(*roles: str) -> int:
        skeleton = [{"role": role, "content": "a"} for role in roles]
        # The slack covers tokens that split differently where the template meets real text.
        return len(_token_ids(skeleton, tokenizer, limit)) + 4 * len(roles)

    def is_long(prompt: Prompt) -> bool:
        if tokenizer is None:
            return False
        roles, size = [], 0
        for message in _messages(prompt):
            roles.append(message["role"])
            size += len(message["content"].encode())
        return size + template_tokens(*roles) > limit and len(_token_ids(prompt, tokenizer, limit)) > limit

    return is_long


# Evaluation problems in the training data


def overlap(train: Problems, evaluation: Problems) -> int:
    """Count evaluation problems that occur in training.

    One occurs if its question is there, ignoring case and spacing, or if a training problem has the same answer and
    one of the questions contains the other, once each set's own instruction is taken off.
    """
    by_question: dict[str, list[int]] = defaultdict(list)
    by_answer: dict[bytes, list[tuple[int, str]]] = defaultdict(list)
    for index, (question, core, answer) in enumerate(_comparable(evaluation.problems)):
        by_question[question].append(index)
        by_answer[answer].append((index, core))
    found: set[int] = set()
    for question, core, answer in _comparable(train.problems):
        found.update(by_question.get(question, []))
        found.update(index for index, other in by_answer.get(answer, []) if other in core or core in other)
    return len(found)


def _comparable(problems: Sequence[Problem]) -> Iterator[tuple[str, str, bytes]]:
    """Yield each question, the same without the sentences that the whole set shares, and a key for its answer."""
    sample = [_words(problem.prompt) for problem in problems[:: max(1, len(problems) // 200)]]
    prefix = suffix = ""
    if len(set(sample)) > 1:
        prefix = os.path.commonprefix(sample)
        suffix = os.path.commonprefix([question[::-1] for question in sample])[::-1]
    # Only whole sentences count: the frame of "What is 2 + 3?" is part of the question.
    prefix = re.sub(r"[^.:?!]*$", "", prefix)
    suffix = suffix[suffix.find(" ") :] if len(suffix.split()) > 3 else ""
    for problem in problems:
        question = _words(problem.prompt)
        core = question.removeprefix(prefix).removesuffix(suffix).strip() or question
        answer = problem.answer.replace(",", "").lstrip("0") if isinstance(problem.answer, str) else problem.answer
        yield question, f" {core} ", _key(answer)


def _words(prompt: Prompt) -> str:
    """Return what the user says, in lower case with single spaces."""
    text = " ".join(message["content"] for message in _messages(prompt) if message["role"] != "system")
    return " ".join(text.lower().split())


# Command line


def _load_tokenizer(model: str) -> Any:
    import model_files  # it imports transformers, which takes seconds

    return model_files.load_tokenizer(model)


def _write(problems: Sequence[Problem], path: Path) -> None:
    """Write each row with its `prompt` and `answer` in final form, so that the file loads as the same problems."""
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for problem in problems:
                row = {"prompt": problem.prompt, "answer": problem.answer}
                row |= {name: value for name, value in problem.row.items() if name not in row}
                print(json.dumps(row, ensure_ascii=False), file=file)
    except OSError as error:
        raise SystemExit(f"error: --out {path}: {error.strerror}; give a file in a writable folder") from None


def main(argv: Sequence[str] | None = None) -> None:
    """Print the report and the first problem, and write a clean copy if asked."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a file, a folder, or a Hub id as org/name[:config][:split]")
    parser.add_argument("--model", help="check lengths with this model's tokenizer, and show the prompt as it sees it")
    parser.add_argument("--max-prompt-tokens", type=int, default=2048, help="with --model, drop longer prompts")
    parser.add_argument("--instruction", default="", help="text to append to bare questions")
    parser.add_argument("--prompt-key", help="the prompt's column; dots reach into nested ones")
    parser.add_argument("--answer-key", help="the answer's column; dots reach into nested ones")
    parser.add_argument("--out", type=Path, help="write the problems to this JSONL file")
    args = parser.parse_args(argv)
    if args.out and args.out.resolve() == Path(args.source).resolve():
        raise SystemExit(f"error: --out {args.out} would overwrite the source; give another name")

    tokenizer = _load_tokenizer(args.model) if args.model else None
    data = load(
        args.source,
        tokenizer,
        max_prompt_tokens=args.max_prompt_tokens,
        instruction=args.instruction,
        prompt_key=args.prompt_key,
        answer_key=args.answer_key,
        flag="data",
    )
    first = data.problems[0]
    if tokenizer is None:
        prompt = _render(first.prompt, None)
    else:
        prompt = tokenizer.decode(encode(first, tokenizer, args.max_prompt_tokens))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(f"{data.report}\n  fingerprint: {data.fingerprint}")
    print(f"\nFirst prompt:\n{prompt}\nIts answer: {str(first.answer)[:200]}")
    if args.out:
        _write(data.problems, args.out)


if __name__ == "__main__":
    main()
