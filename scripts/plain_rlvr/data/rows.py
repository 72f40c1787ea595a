"""One row to one problem. No part of a problem is lost in silence: what is not used is named in the report."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plain_rlvr.data import prompts
from plain_rlvr.data.cells import (
    ChatFormat,
    Problem,
    Prompt,
    as_answer,
    as_messages,
    as_prompt,
    as_text,
    from_text,
    to_json_types,
)
from plain_rlvr.data.choices import add_choices
from plain_rlvr.data.code_rows import code_problem
from plain_rlvr.data.columns import Columns, first_filled, match_columns
from plain_rlvr.data.files import Row
from plain_rlvr.data.tally import Tally
from plain_rlvr.data.templates import PromptTemplate, placeholder

_CLOSELY_READ_ROWS = 1000  # later rows are searched for unused text only in columns that were empty until then


@dataclass(frozen=True)
class Options:
    """The flags that say how to read a row."""

    prompt_key: str | None
    answer_key: str | None
    template: PromptTemplate | None
    instruction: str
    system_prompt: str | None
    chat: ChatFormat


class RowReader:
    """Reads the rows of one source, each of which may have columns of its own."""

    def __init__(self, options: Options, tokenizer: Any, empty_columns: set[str], tally: Tally) -> None:
        self._options, self._tally, self._empty_columns = options, tally, empty_columns
        self._markers = prompts.turn_markers(tokenizer, options.chat)
        self._columns_for = functools.lru_cache(maxsize=1024)(self._match)

    def read(self, place: str, row: Row) -> Problem | None:
        """The row's problem, or None if it lacks a prompt or an answer. Raises ValueError for a broken row."""
        options, tally = self._options, self._tally
        columns, unseen = self._columns_for(tuple(row))
        prompt_column, value = first_filled(row, columns.prompt)
        if options.template:
            prompt_column, value = "--prompt-template", options.template.render(row)
        answer_column, reference = first_filled(row, columns.answer)
        prompt, answer = as_prompt(value), as_answer(reference, answer_column)
        if not answer and columns.code:
            prompt, answer, answer_column = code_problem(prompt, value, row, columns.code)
        elif columns.has_parts and isinstance(prompt, str) and prompt:
            prompt, answer = self._add_parts(prompt, answer, reference, row, columns)
        if isinstance(prompt, str) and prompt:
            prompt = self._finish_question(prompt, value)
        elif prompt and as_messages(prompt)[-1]["role"] == "assistant" and not options.chat.continues:
            prompt = prompt[:-1]  # in fine-tuning data this is the worked solution, which would give the answer away
            tally.add("reply", place)
        if options.answer_key == "none":
            answer_column = "nowhere"
        if prompt:
            tally.columns_used["prompt"][prompt_column] = None
        if answer or options.answer_key == "none":
            tally.columns_used["answer"][answer_column] = None
        if not prompt or not (answer or options.answer_key == "none"):
            tally.add("no answer" if prompt else "no prompt", place)
            return None
        if tally.rows <= _CLOSELY_READ_ROWS or (unseen and any(map(row.get, unseen))):
            self._note_unused(row, columns, prompt, prompt_column, answer_column)
            unseen[:] = [name for name in unseen if not row[name]]
        tools = _as_tools(row[columns.tools]) if columns.tools else None
        return Problem(
            self._with_system(prompt) if options.system_prompt else prompt, answer or None, row, options.chat, tools
        )

    def _match(self, names: tuple[str, ...]) -> tuple[Columns, list[str]]:
        """The meaning of these columns, and a list of those that have held nothing yet."""
        options = self._options
        self._tally.columns_seen.update(dict.fromkeys(names))
        is_named = bool(options.prompt_key or options.template)
        return match_columns(names, options.prompt_key, options.answer_key, is_named, self._empty_columns), list(names)

    def _add_parts(self, question: str, answer: Any, reference: Any, row: Row, columns: Columns) -> tuple[str, Any]:
        """Put the story before the question, and its input and choices after it, unless it holds them already."""
        used = self._tally.columns_used["prompt"]
        for name in columns.before + columns.after:
            if isinstance(row[name], str) and (text := as_text(row[name])) not in question:
                question = f"{text}\n{question}" if name in columns.before else f"{question}\n{text}"
                used[name] = None
        if choices := {name: row[name] for name in columns.choices if row[name] not in (None, "", [])}:
            cell = list(choices.values()) if len(columns.choices) > 1 else row[columns.choices[0]]
            question, answer = add_choices(question, answer, reference, cell)
            used.update(dict.fromkeys(choices))
        return question, answer

    def _finish_question(self, question: str, written: Any) -> str:
        """Add the instruction. A text that goes to the model without a chat template keeps its outer spaces."""
        is_templated = question.startswith(self._markers)
        if (is_templated or self._options.chat.template == "none") and as_text(written) == question:
            question = written if isinstance(written, str) else question
        instruction = self._options.instruction
        return question if is_templated or question.endswith(instruction) else f"{question}\n\n{instruction}"

    def _with_system(self, prompt: Prompt) -> Prompt:
        messages = as_messages(prompt)
        if any(message["role"] == "system" for message in messages) or messages[0]["content"].startswith(self._markers):
            return prompt
        return [{"role": "system", "content": str(self._options.system_prompt)}, *messages]

    def _note_unused(self, row: Row, columns: Columns, prompt: Prompt, prompt_column: str, answer_column: str) -> None:
        """Record each text of the row that is in neither prompt nor answer, with a template that would add it."""
        template, shown = self._options.template, "\n".join(message["content"] for message in as_messages(prompt))
        used = [prompt_column, answer_column, columns.tools, *columns.code.values(), *columns.choices]
        for path, value in _texts(row, [], used):
            name, text = ".".join(path), as_text(value)
            if name in self._tally.unused or text in shown or (template and template.uses(path)):
                continue
            inner = [] if isinstance(prompt, str) else ["-1", "content"]
            question = template.text if template else placeholder(columns.prompt[prompt_column] + inner)
            self._tally.unused[name] = text, f"{placeholder(path)} {question}"


def _texts(value: Any, path: list[str], used: list[str | None]) -> Iterator[tuple[list[str], Any]]:
    """The paths in a row, apart from the used ones, that lead to a list or to text that is more than a number."""
    if path and ".".join(path) in used:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, [*path, str(key)], used)
    elif (isinstance(value, list) and value) or (isinstance(value, str) and not re.fullmatch(r"\s*-?[\d.]*\s*", value)):
        yield path, value


def _as_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Function schemas for the chat template. Any other column called `tools` is left alone."""
    tools = from_text(cell)
    is_schemas = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return to_json_types(tools) if is_schemas else None
