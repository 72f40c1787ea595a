"""A pure function from one row to its problem, and to notes on how it was read."""

import re
from dataclasses import dataclass
from typing import Any

from plain_rlvr.data import cells
from plain_rlvr.data.cells import ChatFormat, Problem, Prompt, as_messages, as_text, from_text, to_json_types
from plain_rlvr.data.choices import add_options, label_of, read_options
from plain_rlvr.data.code_rows import code_problem, published_tests, pytest_file, with_calling_hint
from plain_rlvr.data.columns import Columns, first_filled
from plain_rlvr.data.files import Row
from plain_rlvr.data.templates import PromptTemplate

Notes = list[tuple[str, str]]
"""Pairs of a kind and a name: a "finding", or the column of the "prompt", of a "part" of it or of the "answer"."""


@dataclass(frozen=True)
class Options:
    """How to read a row: the flags, and the `markers` with which an already templated prompt begins."""

    prompt_key: str | None
    answer_key: str | None
    template: PromptTemplate | None
    instruction: str
    system_prompt: str | None
    chat: ChatFormat
    converts_tests: bool
    markers: tuple[str, ...]
    needs_answer: bool = True


def read_row(row: Row, columns: Columns, options: Options) -> tuple[Problem | None, Notes]:
    """Return the row's problem, or None if it lacks a prompt or a needed answer. Raises ValueError if it is broken."""
    notes: Notes = []
    prompt_column, value = first_filled(row, columns.prompt)
    if options.template:
        prompt_column, value = "--prompt-template", options.template.render(row)
    elif value is None and not options.prompt_key and "public_test_cases" in row:  # LiveCodeBench
        prompt_column, value = "question_content", row.get("question_content")
    answer_column, reference = first_filled(row, columns.answer)
    prompt, answer = cells.as_prompt(value), cells.as_answer(reference, answer_column)
    tests: dict[str, Any] | None
    if columns.script and options.converts_tests and (tests := pytest_file(row[columns.script])):
        answer, answer_column = tests, columns.script
    elif columns.code and ("assert" in str(row[columns.script]) if columns.script else not answer):
        prompt, answer, answer_column = code_problem(prompt, value, row, columns.code)
    elif options.converts_tests and (tests := published_tests(reference, row)):
        prompt, answer = with_calling_hint(prompt, tests, row), tests
        answer_column = answer_column or "public_test_cases, private_test_cases"
    elif columns.has_parts and isinstance(prompt, str) and prompt:
        prompt = _add_context(prompt, row, columns, notes)
        prompt, answer = _add_choices(prompt, answer, reference, row, columns, notes)
    if isinstance(prompt, str) and prompt:
        prompt = _finish_question(prompt, value, options)
    elif prompt and isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not options.chat.continues:
        prompt = prompt[:-1]  # in fine-tuning data this is the worked solution, which would give the answer away
        notes.append(("finding", "reply"))
    if prompt:
        notes.append(("prompt", prompt_column))
    if has_answer := answer or options.answer_key == "none" or not options.needs_answer:
        notes.append(("answer", answer_column or "nowhere"))
    if not prompt or not has_answer:
        return None, [*notes, ("finding", "no answer" if prompt else "no prompt")]
    if isinstance(prompt, list) and max(map(len, prompt)) > 2:  # > 2: tool calls
        prompt = [cells.map_arguments(cells.without_nulls(message), str, from_text) for message in prompt]
    if tools := _as_tools(row[columns.tools]) if columns.tools else None:
        notes.append(("part", str(columns.tools)))
    return Problem(prompt, answer or None, row, options.chat, tools), notes


def _add_context(question: str, row: Row, columns: Columns, notes: Notes) -> str:
    """Put the story before the question and the input after it, unless the question already contains them."""
    for name in columns.before + columns.after:
        if isinstance(row[name], str | int | float) and (text := as_text(row[name])) not in question:
            question = f"{text}\n{question}" if name in columns.before else f"{question}\n{text}"
            notes.append(("part", name))
    return question


def _add_choices(question: str, answer: Any, written: Any, row: Row, columns: Columns, notes: Notes) -> tuple[str, Any]:
    """Append a multiple-choice question's options, and turn its answer into a letter."""
    names, cell = ([columns.choices], row[columns.choices]) if columns.choices else ([], None)
    options = read_options(cell)
    if not options and isinstance(from_text(cell), str) and as_text(cell) not in question:
        question = f"{question}\n{as_text(cell)}"
        notes.append(("part", names[0]))
    # Columns a, b and c may also be operands. They are options only if a non-numeric answer names one of them.
    if not cell and columns.lettered and isinstance(answer, str) and not re.fullmatch(r"-?[\d.]+", answer):
        options = {letter: row[name] for letter, name in columns.lettered.items()}
        names = list(columns.lettered.values())
        options = options if label_of(answer, written, options)[0] in options else {}
    if options:
        notes += [("part", name) for name in names]
        question = add_options(question, options)
        answer, is_index = label_of(answer, written, options) if isinstance(answer, str) else (answer, False)
        if is_index:
            notes.append(("finding", "index"))
    return question, answer


def _finish_question(question: str, written: Any, options: Options) -> str:
    """Add the instruction. A text that goes to the model without a chat template keeps its outer spaces."""
    is_templated = question.startswith(options.markers)
    if (is_templated or options.chat.template == "none") and as_text(written) == question:
        question = written if isinstance(written, str) else question
    is_finished = is_templated or question.endswith(options.instruction)
    return question if is_finished else f"{question}\n\n{options.instruction}"


def with_system(prompt: Prompt, options: Options) -> Prompt:
    messages = as_messages(prompt)
    if any(message["role"] == "system" for message in messages) or messages[0]["content"].startswith(options.markers):
        return prompt
    return [{"role": "system", "content": str(options.system_prompt)}, *messages]


def _as_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Function schemas for the chat template. Any other column called `tools` is left alone."""
    tools = from_text(cells.without_nulls(cell))
    tools = [tools] if isinstance(tools, dict) and {"function", "parameters"} & tools.keys() else tools
    is_schemas = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return to_json_types(tools) if is_schemas else None
