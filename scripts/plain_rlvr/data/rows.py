"""A pure function from one row to its problem, and to notes on how it was read."""

import re
from dataclasses import dataclass
from typing import Any

from plain_rlvr.console import require
from plain_rlvr.data import cells, prompts
from plain_rlvr.data.cells import Problem, Prompt, as_messages, as_text, from_text, to_json_types
from plain_rlvr.data.choices import add_options, label_of, read_options
from plain_rlvr.data.code_rows import code_problem, published_tests, pytest_file, with_calling_hint
from plain_rlvr.data.columns import KNOWN_NAMES, Columns, first_filled
from plain_rlvr.data.files import Row, fold, is_list_of_dicts
from plain_rlvr.data.templates import PromptTemplate
from plain_rlvr.settings import PromptArgs

Notes = list[tuple[str, str]]
"""Pairs of a kind and a name: a "finding", or a column of the "prompt", a "part" of it, the "answer" or "tests"."""


@dataclass(frozen=True, kw_only=True)
class RewardNeeds:
    """What the reward changes about loading."""

    instruction: str | None = None  # for bare questions, unless --instruction replaces it
    tools: list[dict[str, Any]] | None = None  # the schemas for rows that have none
    sees_row: bool = False  # rows then merge only if all their columns are equal
    converts_tests: bool = True  # otherwise a published list of code tests stays JSON text
    needs_answer: bool = True  # an `Env` needs none, unless --answer-key names one


class RowSettings:
    """How to read a row: the flags, checked and combined with what the reward needs."""

    def __init__(self, args: PromptArgs, reward: RewardNeeds, tokenizer: Any) -> None:
        has_two_prompts = args.prompt_key and args.prompt_template
        require(not has_two_prompts, "--prompt-key and --prompt-template both name the prompt; drop one")
        self.prompt_key, self.answer_key = args.prompt_key, args.answer_key
        self.chat = prompts.chat_format(args)
        self.template = PromptTemplate(args.prompt_template) if args.prompt_template else None
        self.markers = prompts.turn_markers(tokenizer, self.chat)  # an already templated prompt begins with one
        self.system_prompt = args.system_prompt
        self.instruction = args.instruction or ""
        if args.instruction is None and args.chat_template != "none":
            self.instruction = reward.instruction or ""
        self.converts_tests = reward.converts_tests and args.answer_key != "none"
        self.needs_answer = reward.needs_answer or bool(args.answer_key)
        names = [*KNOWN_NAMES, *(self.template.names if self.template else ())]
        names += [key for key in (args.prompt_key, args.answer_key) if key]
        self.header_names = {fold(name) for name in names} | {fold(name.partition(".")[0]) for name in names}


def read_row(row: Row, columns: Columns, settings: RowSettings, is_evaluation: bool) -> tuple[Problem | None, Notes]:
    """Make the row's problem: None without a prompt or, in training, a needed answer. Raises ValueError if broken."""
    notes: Notes = []
    prompt_column, prompt_cell = first_filled(row, columns.prompt)
    if settings.template:
        prompt_column, prompt_cell = "--prompt-template", settings.template.render(row)
    elif prompt_cell is None and not settings.prompt_key and "public_test_cases" in row:  # LiveCodeBench
        prompt_column, prompt_cell = "question_content", row.get("question_content")
    answer_column, answer_cell = first_filled(row, columns.answer)
    prompt, answer = cells.as_prompt(prompt_cell), cells.as_answer(answer_cell, answer_column)

    # Code tests take the answer's place. Any other question may have parts in other columns.
    tests: dict[str, Any] | None
    if columns.script and settings.converts_tests and (tests := pytest_file(row[columns.script])):
        answer, answer_column = tests, columns.script
    elif columns.code and ("assert" in str(row[columns.script]) if columns.script else not answer):
        prompt, answer, answer_column = code_problem(prompt, prompt_cell, row, columns.code)
        notes += [("tests", name) for name in columns.code.values()]
    elif settings.converts_tests and (tests := published_tests(answer_cell, row)):
        prompt, answer = with_calling_hint(prompt, tests, row), tests
        answer_column = answer_column or "public_test_cases, private_test_cases"
        notes += [("tests", name) for name in ["starter_code", *answer_column.split(", ")]]
    elif columns.has_parts and isinstance(prompt, str) and prompt:
        prompt = _add_context(prompt, row, columns, notes)
        prompt, answer = _add_choices(prompt, answer, answer_cell, row, columns, notes)

    if prompt and isinstance(prompt, str):
        prompt = _add_instruction(prompt, prompt_cell, settings)
    elif prompt and isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not settings.chat.continues:
        prompt = prompt[:-1]  # in fine-tuning data this is the worked solution, which would give the answer away
        notes.append(("finding", "reply"))
    if prompt:
        notes.append(("prompt", prompt_column))
    has_answer = answer or settings.answer_key == "none" or not settings.needs_answer
    if has_answer:
        notes.append(("answer", answer_column or "nowhere"))
    if not prompt or not (has_answer or is_evaluation):
        return None, [*notes, ("finding", "no answer" if prompt else "no prompt")]

    if isinstance(prompt, list) and max(map(len, prompt)) > 2:  # > 2: tool calls
        prompt = [cells.map_arguments(cells.without_nulls(message), str, from_text) for message in prompt]
    if settings.system_prompt:
        prompt = _add_system_prompt(prompt, settings)
    tools = _as_tools(row[columns.tools]) if columns.tools else None
    if tools:
        notes.append(("part", str(columns.tools)))
    return Problem(prompt, answer or None, row, settings.chat, tools), notes


def _add_context(question: str, row: Row, columns: Columns, notes: Notes) -> str:
    """Put the story before the question and the input after it, unless the question already contains them."""
    for name in columns.before + columns.after:
        if isinstance(row[name], str | int | float) and (text := as_text(row[name])) not in question:
            question = f"{text}\n{question}" if name in columns.before else f"{question}\n{text}"
            notes.append(("part", name))
    return question


def _add_choices(question: str, answer: Any, written: Any, row: Row, columns: Columns, notes: Notes) -> tuple[str, Any]:
    """Append a multiple-choice question's options, and turn its answer into a letter."""
    names = [columns.choices] if columns.choices else []
    cell = row[columns.choices] if columns.choices else None
    options = read_options(cell)
    if not options and isinstance(from_text(cell), str) and as_text(cell) not in question:
        question = f"{question}\n{as_text(cell)}"
        notes.append(("part", names[0]))
    # Columns a, b and c may also be operands. They are options only if a non-numeric answer names one of them.
    if not cell and columns.lettered and isinstance(answer, str) and not re.fullmatch(r"-?[\d.]+", answer):
        options = {letter: row[name] for letter, name in columns.lettered.items()}
        names = list(columns.lettered.values())
        if label_of(answer, written, options)[0] not in options:
            options = {}
    if options:
        notes += [("part", name) for name in names]
        question = add_options(question, options)
    if options and isinstance(answer, str):
        answer, is_index = label_of(answer, written, options)
        if is_index:
            notes.append(("finding", "index"))
    return question, answer


def _add_instruction(question: str, written: Any, settings: RowSettings) -> str:
    """Append the instruction. A text that goes to the model without a chat template gets its outer spaces back."""
    is_templated = question.startswith(settings.markers)
    is_raw = is_templated or settings.chat.template == "none"
    if is_raw and isinstance(written, str) and as_text(written) == question:
        question = written
    if is_templated or question.endswith(settings.instruction):
        return question
    return f"{question}\n\n{settings.instruction}"


def _add_system_prompt(prompt: Prompt, settings: RowSettings) -> Prompt:
    messages = as_messages(prompt)
    has_system = any(message["role"] == "system" for message in messages)
    if has_system or messages[0]["content"].startswith(settings.markers):
        return prompt
    return [{"role": "system", "content": str(settings.system_prompt)}, *messages]


def _as_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Read a cell as function schemas. Any other column called `tools`, such as a list of names, gives None."""
    tools = from_text(cells.without_nulls(cell))
    if isinstance(tools, dict) and ("function" in tools or "parameters" in tools):
        tools = [tools]
    return to_json_types(tools) if is_list_of_dicts(tools) else None
