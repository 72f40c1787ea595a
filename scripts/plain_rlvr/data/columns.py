"""Find the columns that hold a row's prompt, answer or tests. Case and separators in their names do not matter."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from plain_rlvr.data.cells import from_text
from plain_rlvr.data.files import Row, fold

# In order of preference. Vague names often mean something else, so they count only where no clear one is present.
_PROMPT_NAMES = ["prompt", "question", "problem", "query", "problem_statement", "messages"]
_VAGUE_PROMPT_NAMES = ["instruction", "description", "text", "input", "questions", "problems", "task"]
_ANSWER_NAMES = ["answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer"]
_SHORT_ANSWER_NAMES = ["correct_answer", "target", "label", "gold", "reference", "answers"]
_VAGUE_ANSWER_NAMES = [*_SHORT_ANSWER_NAMES, "solution", "output"]
_CODE_NAMES = ["test_list", "test_imports", "test_setup_code", "test", "entry_point", "input_output", "starter_code"]
_LAST_RESORT_ANSWER_NAMES = ["answer_key", "correct", "messages.1.ground_truth.value"]
_STORY_NAMES = {"body", "story", "passage", "context"}
_CHOICES_NAMES = {"choices", "options", "answerchoices"}
_ONE_CHOICE = re.compile(r"(?:option|choice|op)?([a-j])")
KNOWN_NAMES = _PROMPT_NAMES + _VAGUE_PROMPT_NAMES + _ANSWER_NAMES + _VAGUE_ANSWER_NAMES + _CODE_NAMES


@dataclass
class Columns:
    """Where to look in a row. `prompt` and `answer` map a dotted name to a path: a column, then keys inside it."""

    prompt: dict[str, list[str]]
    answer: dict[str, list[str]]
    code: dict[str, str]
    """The row's own spelling of each column that code data sets use; empty if the row has no tests."""
    tools: str | None
    before: list[str] = field(default_factory=list)
    """Columns that go before the question, such as a story."""
    after: list[str] = field(default_factory=list)
    """Columns that go after it, such as Alpaca's `input`."""
    choices: str | None = None
    lettered: dict[str, str] = field(default_factory=dict)
    """Columns that may each hold one option, by its letter."""
    has_parts: bool = False
    """Whether any of `before`, `after`, `choices` and `lettered` is set."""
    script: str | None = None
    """A column that may hold a script of asserts."""


def match_columns(
    names: Sequence[str], prompt_key: str | None, answer_key: str | None, prompt_is_named: bool, empty: set[str]
) -> Columns:
    """Decide what a row's columns mean. `empty` names the columns that are blank in the source's first rows."""
    answer, code = _answer_columns(names, answer_key, empty)
    if prompt_key:
        prompt = _paths(names, [prompt_key])
    elif _has_tests(code):
        # In MBPP, `instruction` is the prompt with the function's name added.
        prompt = _paths(names, ["instruction", *_PROMPT_NAMES, *_VAGUE_PROMPT_NAMES])
    else:
        prompt = _paths(names, _PROMPT_NAMES) or _paths(names, [*_VAGUE_PROMPT_NAMES, "conversations"], limit=1)
    columns = Columns(prompt, answer, code, tools=next((name for name in names if fold(name) == "tools"), None))
    columns.script = code.get("test") if not _has_tests(code) else None
    if not prompt_is_named and "prepared" not in names:  # prepare.py marks the rows that it has completed
        others = {fold(name): name for name in names if name not in prompt and name not in answer}
        columns.before = [name for folded, name in others.items() if folded in _STORY_NAMES]
        columns.after = [others["input"]] if "input" in others and [*map(fold, prompt)] == ["instruction"] else []
        columns.choices = next((name for folded, name in others.items() if folded in _CHOICES_NAMES), None)
        lettered = {match[1].upper(): name for key, name in others.items() if (match := _ONE_CHOICE.fullmatch(key))}
        if len(lettered) > 2 and "ABCDEFGHIJ".startswith("".join(sorted(lettered))):
            columns.lettered = dict(sorted(lettered.items()))
        columns.has_parts = bool(columns.before or columns.after or columns.choices or columns.lettered)
    return columns


def _has_tests(code: dict[str, str]) -> bool:
    return "test_list" in code or "input_output" in code or {"test", "entry_point"} <= code.keys()


def _answer_columns(names: Sequence[str], key: str | None, empty: set[str]) -> tuple[dict, dict[str, str]]:
    """The paths that may hold the answer, and the columns of code tests if there are any."""
    code = {wanted: name for wanted in _CODE_NAMES for name in names if fold(name) == fold(wanted)}
    has_tests = _has_tests(code)
    if key == "none":
        return {}, {}
    if key:
        return ({}, code) if has_tests and fold(key) in map(fold, code) else (_paths(names, [key]), {})
    answer = _paths(names, _ANSWER_NAMES)
    if has_tests:
        return answer, code
    if not answer:
        return _paths(names, _VAGUE_ANSWER_NAMES + _LAST_RESORT_ANSWER_NAMES, limit=1), code if "test" in code else {}
    return answer | (_paths(names, _SHORT_ANSWER_NAMES, limit=1) if empty.issuperset(answer) else {}), {}


def _paths(names: Sequence[str], keys: Iterable[str], limit: int | None = None) -> dict[str, list[str]]:
    """Find each dotted key among the column names: as one name, as in a flattened table, or else as a nested path."""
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


def if_present(key: str | None, rows: list[tuple[str, Row]]) -> str | None:
    """Return `key` if any of the rows has a value there."""
    with contextlib.suppress(ValueError):  # A cell that is nested too deeply is refused later, with its line.
        if key and all(_follow(row, [key]) is None and _follow(row, key.split(".")) is None for _, row in rows):
            return None
    return key


def first_filled(row: Row, paths: dict[str, list[str]]) -> tuple[str, Any]:
    """Return the dotted name and value of the first path whose value is not empty."""
    for name, path in paths.items():
        value = row[path[0]] if len(path) == 1 else _follow(row, path)
        if value is not None and value != "":
            return name, value
    return "", None


def _follow(value: Any, path: list[str]) -> Any:
    for key in path:
        try:
            value = value[key]
        except (KeyError, TypeError):
            value = _loose_item(from_text(value), key)
    return value


def _loose_item(value: Any, key: str) -> Any:
    """Return a dict's item under another spelling of `key`, or a list's item by its number."""
    if isinstance(value, dict):
        return next((item for name, item in value.items() if fold(str(name)) == fold(key)), None)
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    return None
