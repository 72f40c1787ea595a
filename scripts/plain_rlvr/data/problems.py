"""The one loader. `load` streams the rows of each source through four stages, and holds few of them at a time:

1. Read: a file, a folder, a function or a Hub id gives rows, with every value as it was written.
2. Parse: a row becomes a prompt and an answer. One that lacks either is dropped, but an evaluation set loses none.
3. Merge: of the problems with one prompt and answer, the first stays. If the reward sees the row, that must match too.
4. Filter: a prompt over the limit is dropped, unless --long-prompts cut keeps it to be truncated later.

The rest is stored in order and hashed into the fingerprint. Runs store that, so the keys below must not change.
"""

import copy
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plain_rlvr.data import prompts
from plain_rlvr.data.cells import Answer, ChatFormat, Problem, Prompt, to_json_types
from plain_rlvr.data.columns import Columns, if_present, match_columns
from plain_rlvr.data.files import Row, Rows, Source
from plain_rlvr.data.report import Report
from plain_rlvr.data.rows import RewardNeeds, RowSettings, read_row
from plain_rlvr.data.sources import read, short_names
from plain_rlvr.data.stored import StoredProblems
from plain_rlvr.settings import PromptArgs

NO_LIMIT = 2**31


@dataclass
class Problems:
    problems: StoredProblems
    report: str
    fingerprint: str  # of the prompts, answers and any rows that the reward sees, in any file format
    sources: Sequence[str]  # the short name of each, for metric keys
    origins: set[tuple[str, str | None]]  # each source's full path or Hub id, and its split


def load(
    sources: Sequence[Source], tokenizer: Any, args: PromptArgs, reward: RewardNeeds, max_prompt_tokens: int = NO_LIMIT
) -> Problems:
    """Read the distinct, usable problems of `sources`. With no tokenizer, lengths are not checked."""
    settings = RowSettings(args, reward, tokenizer)
    is_long = prompts.length_check(tokenizer, max_prompt_tokens, settings.chat)
    merger = _Merger(reward.sees_row)
    stored = StoredProblems(settings.chat)
    fingerprint = hashlib.sha256(_chat_key(settings.chat))
    by_name = {source.name: source for source in sources}  # a source that is named twice is read once
    names = short_names(list(by_name))
    reports, origins = [], set()
    for given in by_name.values():
        source = replace(given, header_names=settings.header_names, encoding=args.encoding, notes=[])
        report = Report(source, max_prompt_tokens)

        rows = read(source)  # 1. Read
        parsed = _parse(rows, source, settings, report)  # 2. Parse
        for place, problem, identity in merger.merge(parsed, report):  # 3. Merge
            problem.tools = problem.tools or reward.tools  # they count for its length, but not its identity
            if is_long(problem):  # 4. Filter
                report.add(args.long_prompts, place)
                if args.long_prompts == "drop":
                    continue
            report.add_kept(problem, place, settings.markers)
            stored.append(problem, names[source.name])
            fingerprint.update(identity)

        report.require_problems(args.prompt_key, args.answer_key)
        reports.append(report.text(reward.sees_row))
        path = os.path.expanduser(source.name.removesuffix(f":{source.split}"))
        origins.add((os.path.realpath(path), source.split))
    stored.flush()
    return Problems(stored, "\n".join(reports), fingerprint.hexdigest()[:16], list(names.values()), origins)


def _parse(rows: Rows, source: Source, settings: RowSettings, report: Report) -> Iterator[tuple[str, Problem]]:
    """Yield the place and problem of each row with a prompt and an answer. For evaluation, a prompt is enough."""
    head = list(itertools.islice(rows, 100))
    settings = _drop_flags_that_do_not_fit(settings, source, head)
    is_named = bool(settings.prompt_key or settings.template)
    empty = {name for _, row in head for name in row}
    for _, row in head:
        empty -= {name for name, cell in row.items() if cell not in (None, "")}

    @functools.lru_cache(maxsize=1024)
    def columns_of(names: tuple[str, ...]) -> Columns:
        report.add_columns(names, settings.template)
        return match_columns(names, settings.prompt_key, settings.answer_key, is_named, empty)

    without_prompt = []
    for place, row in itertools.chain(head, rows):
        try:
            problem, notes = read_row(row, columns_of(tuple(row)), settings, source.is_evaluation)
        except (ValueError, TypeError, RecursionError) as error:
            source.fail(f"{place}: {error}", "fix it, or name other columns with --prompt-key and --answer-key")
        report.add_row(place, notes)
        if problem:
            yield place, problem
        elif source.is_evaluation and "answer" in dict(notes):
            without_prompt.append(place)
    if without_prompt and report.columns_used["prompt"]:
        source.fail(f"{without_prompt[0]} has an answer but no prompt", "fix or remove it, as a set is scored whole")


def _drop_flags_that_do_not_fit(settings: RowSettings, source: Source, head: list[tuple[str, Row]]) -> RowSettings:
    """Fall back to the usual columns where an evaluation set lacks those that were named for the training set."""
    settings = copy.copy(settings)
    if source.is_evaluation:
        settings.prompt_key = if_present(settings.prompt_key, head)
        if settings.answer_key != "none":
            settings.answer_key = if_present(settings.answer_key, head)
    if source.template_is_optional and settings.template and head and not settings.template.fits(head[0][1]):
        source.notes.append("warning: it lacks the columns of --prompt-template, so the usual ones are read")
        settings.template = None
    return settings


class _Merger:
    """Remembers a key for every prompt and answer, across sources."""

    def __init__(self, sees_row: bool) -> None:
        self._sees_row = sees_row
        self._first_answers: dict[bytes, bytes] = {}
        self._conflicting: set[bytes] = set()

    def merge(self, parsed: Iterator[tuple[str, Problem]], report: Report) -> Iterator[tuple[str, Problem, bytes]]:
        """Yield the first problem with each prompt, answer and, if it counts, row; and the bytes that identify it."""
        for place, problem in parsed:
            prompt, answer = _prompt_key(problem), short_key(problem.answer)
            rest = answer + row_key(problem) if self._sees_row else answer
            first = self._first_answers.get(prompt)
            if first is None:
                self._first_answers[prompt] = rest
            elif rest == first or prompt + rest in self._conflicting:
                report.add("repeated", place)
                continue
            else:
                self._conflicting.add(prompt + rest)
                report.add("other row" if first.startswith(answer) else "conflict", place)
            yield place, problem, prompt + rest


def _chat_key(chat: ChatFormat) -> bytes:
    flags = {"continues": chat.continues, "kwargs": chat.kwargs, "template": chat.template}
    return b"" if chat == ChatFormat() else json.dumps(flags, sort_keys=True).encode()


def _prompt_key(problem: Problem) -> bytes:
    """Identify all that a chat template may show: roles and contents, tools, and other fields such as tool calls."""
    key = short_key(problem.prompt)
    if problem.tools:
        key += short_key({"tools": problem.tools})
    if isinstance(problem.prompt, list) and max(map(len, problem.prompt)) > 2:
        fields = []
        for message in problem.prompt:
            fields.append({name: value for name, value in message.items() if value and name not in ("role", "content")})
        if any(fields):
            key += short_key({"fields": to_json_types(fields)})
    return key


def row_key(problem: Problem) -> bytes:
    return short_key(to_json_types(problem.row))


def short_key(value: Prompt | Answer) -> bytes:
    """Return a short stand-in for a prompt or answer: its hash, or its own bytes if they are fewer."""
    if isinstance(value, list):
        value = "".join([f"\0{message['role']}\0{message['content']}" for message in value])
    elif isinstance(value, dict):
        value = json.dumps(value, sort_keys=True)
    text = (value or "").encode()
    return text + b"\0" if len(text) < 15 else hashlib.sha256(text).digest()[:15]
