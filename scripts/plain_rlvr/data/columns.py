"""Which columns of a row hold its prompt, its answer or its tests, under any of their usual spellings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from plain_rlvr.data.cells import Answer, Prompt, as_text, from_text, to_json_types
from plain_rlvr.data.files import Row, fold

# In order of preference. Vague names often mean something else, so they count only where no clear one is present.
_PROMPT_NAMES = ["prompt", "question", "problem", "query", "problem_statement", "messages"]
_VAGUE_PROMPT_NAMES = ["instruction", "description", "text", "input", "questions", "problems", "task"]
_ANSWER_NAMES = ["answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer"]
_VAGUE_ANSWER_NAMES = ["correct_answer", "target", "label", "gold", "reference", "answers", "solution", "output"]
_CODE_NAMES = ["test_list", "test_imports", "test_setup_code", "test", "entry_point", "input_output", "starter_code"]
KNOWN_NAMES = _PROMPT_NAMES + _VAGUE_PROMPT_NAMES + _ANSWER_NAMES + _VAGUE_ANSWER_NAMES + _CODE_NAMES


@dataclass
class Columns:
    """Where to look in a row. Each path, under its dotted name, is a column followed by the keys inside it."""

    prompt: dict[str, list[str]]
    answer: dict[str, list[str]]
    code: dict[str, str]
    """The row's own spelling of each column that code data sets use; empty if the row has no tests."""


def match_columns(names: Sequence[str], prompt_key: str | None, answer_key: str | None) -> Columns:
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
        return Columns(prompt, {}, code)
    if answer_key:
        return Columns(prompt, _paths(names, [answer_key]), {})
    answer = _paths(names, _ANSWER_NAMES)
    if not answer and not code:
        answer = _paths(names, _VAGUE_ANSWER_NAMES, limit=1)
    return Columns(prompt, answer, code)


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


def if_present(key: str | None, rows: list[tuple[str, Row]]) -> str | None:
    """Return `key` if any of the rows has a value there."""
    found = key and any(_follow(row, [key]) is not None or _follow(row, key.split(".")) is not None for _, row in rows)
    return key if found else None


def first_filled(row: Row, paths: dict[str, list[str]]) -> tuple[str, Any]:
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
            value = _loose_item(from_text(value), key)
    return value


def _loose_item(value: Any, key: str) -> Any:
    """Return a dict's item under another spelling of `key`, or a list's item by its number."""
    if isinstance(value, dict):
        return next((item for name, item in value.items() if fold(str(name)) == fold(key)), None)
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    return None


# Code problems


def code_problem(prompt: Prompt, written: Any, row: Row, columns: dict[str, str]) -> tuple[Prompt, Answer, str]:
    """Return a prompt that says how the program is called, its tests, and the column they came from."""
    cells = {name: row[column] for name, column in columns.items() if row[column]}
    if "test" in cells and "entry_point" in cells:
        setup = written if isinstance(written, str) else ""
        return prompt, {"test": cells["test"], "entry_point": cells["entry_point"], "setup": setup}, columns["test"]
    column = "test_list" if "test_list" in cells else "input_output"
    tests = to_json_types(from_text(cells.get(column)))
    if not tests or isinstance(tests, str):  # Text that does not parse costs its row, not the data set.
        return prompt, "", ""
    starter_code = as_text(cells.get("starter_code"))
    answer: dict[str, Any]
    if isinstance(tests, dict):
        answer, hint = tests, _calling_hint(tests.get("fn_name"), starter_code)
    elif isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        imports = from_text(cells.get("test_imports", []))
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
