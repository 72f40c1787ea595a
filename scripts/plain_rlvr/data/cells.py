"""What a problem is, and how a row's cells become its prompt and answer. An answer stays as it was written."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any

from plain_rlvr.data.files import JSON, Row, check_depth

Prompt = str | list[dict[str, str]]
Answer = str | dict[str, Any] | None

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}  # ShareGPT's
# The first branch skips the strings of JSON, or of a dict that pandas wrote, so that a #### in them is not found.
_ANSWER_MARK = re.compile(r"""(?:^|[\[{:,])\s*(["'])(?:\\.|(?!\1).)*+\1|(?<!\S)(?P<mark>####)[^\S\n]""")
_ANSWER_LINE = re.compile(r"(?s:.*)\banswer(?: is\b[ *]*:?|[ *]*:)[ *]*(\S.*?)[ *.]*", re.IGNORECASE)


@dataclass(frozen=True)
class ChatFormat:
    """How messages become the text that the model sees."""

    template: str = "auto"
    """The tokenizer's own ("auto"), "none", or a template's text."""
    kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    continues: bool = False
    """Whether a final assistant message is the start of the response."""
    today: date = field(default_factory=date.today, compare=False)
    """What the template's `strftime_now` formats."""


@dataclass
class Problem:
    prompt: Prompt
    """A bare question with the instruction appended, or chat messages."""
    answer: Answer
    """The reference as written, a dict of code tests, or None under `--answer-key none`."""
    row: Row
    """The data row, in JSON's types."""
    chat: ChatFormat = ChatFormat()
    tools: list[dict[str, Any]] | None = None
    """Function schemas for the chat template."""
    source: str = field(default="", compare=False)
    """The short name of its data set."""
    id: int = field(default=-1, compare=False)
    """Its place among the loaded problems, which is the same in every launch on the same data."""

    @property
    def question(self) -> str:
        """What the user says last."""
        messages = as_messages(self.prompt)
        return next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])["content"]


def as_messages(prompt: Prompt) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def from_text(value: Any) -> Any:
    """Return the list or dict that a cell holds as JSON, or as pandas writes it to CSV, else the cell unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        check_depth(value)
        for parse in (JSON.decode, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
                    return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def as_prompt(value: Any) -> Prompt:
    """Return a cell as a question or as chat messages; empty if there is none."""
    if isinstance(value, str) and value.startswith("[") and ("role" in value or "from" in value):
        value = from_text(value)
        if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role\W+(user|system)|content)["']""", value):
            raise ValueError("the prompt begins as a list of messages, but is not valid JSON")
    if not isinstance(value, list):
        return as_prompt([value]) if isinstance(value, dict) else as_text(value)
    messages = []
    has_text = False
    for message in value:
        message = _as_message(message)
        messages.append(message)
        has_text = has_text or (message["role"] != "system" and message["content"].strip() != "")
    return messages if has_text else ""


def _as_message(message: Any) -> dict[str, str]:
    try:
        if message.get("role") == "user" and isinstance(text := message.get("content"), str) and text.isascii():
            return message  # most need none of the rest
        if "role" not in message:
            message = {"role": _ROLES.get(message["from"].lower(), message["from"]), "content": message.get("value")}
        content = message.get("content") or ""
        content = _checked(content if isinstance(content, str) else _join_parts(content))
        return {**message, "role": message["role"].strip().lower(), "content": content}
    except (KeyError, TypeError, AttributeError):
        raise ValueError('the prompt is neither text nor a list of {"role": ..., "content": text}') from None


def _join_parts(parts: list[Any]) -> str:
    """The text of a message whose content is a list, as in OpenAI's format."""
    for part in parts:
        if isinstance(part, dict) and not isinstance(part.get("text"), str):
            raise ValueError(f"a message has a part of type {part.get('type')!r}, and only text can be trained on")
    return "\n".join(part if isinstance(part, str) else part["text"] for part in parts)


def map_arguments(message: dict[str, Any], kind: type, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Copy a message, and convert its tool calls' arguments where they are of that `kind`."""
    message = to_json_types(message)
    for call in message.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), kind):
            function["arguments"] = convert(function["arguments"])
    return message


def without_nulls(value: Any) -> Any:
    """Parquet gives each dict of a column the keys of all the others, as nulls. A nullable default is meant, though."""
    if not isinstance(value, dict):
        return [without_nulls(item) for item in value] if isinstance(value, list) else value
    is_nullable = value.get("nullable") is True or "'null'" in str([value.get("type"), value.get("anyOf")])
    return {key: without_nulls(x) for key, x in value.items() if x is not None or (key == "default" and is_nullable)}


def as_answer(value: Any, column: str) -> Answer:
    """Return a cell as the reference's text or as a dict; empty if there is none."""
    if isinstance(value, str) and value.isascii() and value.isalnum():  # most answers need none of the rest
        return value
    if isinstance(value, dict):
        return to_json_types(value)
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], str):
            return as_answer(value[0], column)
        return json.dumps(to_json_types(value), ensure_ascii=False) if value else ""
    text = as_text(value)
    if text.startswith("{") and re.search(r"""["'](inputs|asserts|test)["']""", text):
        tests = from_text(text)
        return to_json_types(tests) if isinstance(tests, dict) else text
    if listed := re.fullmatch(r"""\[\s*('[^']*'|"[^"]*")\s*\]""", text):  # a list of one string, saved as text
        is_raw_latex = re.search(r"(?<!\\)\\[a-zA-Z]{2}", listed[1])  # a parser would read its \frac as a form feed
        unquoted = None if is_raw_latex else from_text(text)
        return as_answer(unquoted if isinstance(unquoted, list) else listed[1][1:-1], column)
    if "####" in text and (marks := [match for match in _ANSWER_MARK.finditer(text) if match["mark"]]):
        work, final = text[: marks[-1].start()], text[marks[-1].end() :].strip()
        is_drawing = work and not re.search(r"\w", work)  # such as the maze `#..# #### #..#`
        if not is_drawing and "\n" not in final:  # More lines after it would make it a Markdown heading.
            return final
    return _final_answer(text) if column.lower() == "solution" else text


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return _checked(value).replace("\r\n", "\n").strip("\0").strip()
    if isinstance(value, bytes):
        return as_text(value.decode())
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


def _final_answer(solution: str) -> str:
    """Return a worked solution's last box, or its closing "Answer: x" or "answer is x", or else all of it."""
    _, box, rest = solution.replace("\\fbox{", "\\boxed{").rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    line = _ANSWER_LINE.fullmatch(solution[-300:])
    return line[1] if line else solution


def to_json_types(value: Any) -> Any:
    """Copy a value with JSON's types only. Dates, bytes and the like become text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    return float(value) if isinstance(value, float | Decimal) else str(value)
