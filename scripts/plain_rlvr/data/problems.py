"""The one loader: from sources to distinct, usable problems, with a report and a fingerprint of their content."""

import array
import functools
import hashlib
import itertools
import json
import marshal
import os
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from plain_rlvr.console import require, user_error
from plain_rlvr.data import prompts, sources
from plain_rlvr.data.cells import Answer, ChatFormat, Problem, Prompt, to_json_types
from plain_rlvr.data.columns import KNOWN_NAMES, Columns, if_present, match_columns
from plain_rlvr.data.files import Row, Source, fold
from plain_rlvr.data.report import Report
from plain_rlvr.data.rows import Options, read_row, with_system
from plain_rlvr.data.templates import PromptTemplate

_CLOSELY_READ_ROWS = 1000  # a later row is searched for unused text only if it fills a column that was empty so far


@dataclass
class Problems:
    name: str
    """Short, for metric keys."""
    problems: Sequence[Problem]
    """In file order."""
    report: str
    fingerprint: str
    """A hash of the prompts and answers, and of the rows if the reward sees them, whatever the file format."""
    sources: Sequence[str] = ()
    """The short name of each source."""
    origins: frozenset[tuple[str, str | None]] = frozenset()
    """Each source's full path or Hub id, with the split that was read."""

    def without(self, ids: Collection[int]) -> "Problems":
        """Leave out some problems, and number the others anew. The fingerprint stays that of all."""
        return replace(self, problems=_Selection(self.problems, set(ids))) if ids else self


def load(
    source: str | Sequence[str],
    tokenizer: Any,
    *,
    max_prompt_tokens: int,
    instruction: str = "",
    prompt_key: str | None = None,
    answer_key: str | None = None,
    long_prompts: Literal["drop", "cut"] = "drop",
    flag: str = "--data",
    prompt_template: str | None = None,
    system_prompt: str | None = None,
    chat_template: str = "auto",
    chat_template_kwargs: str = "",
    continue_final_message: bool = False,
    template_date: str | None = None,
    encoding: str | None = None,
    template_is_optional: bool = False,
    tools: list[dict[str, Any]] | None = None,
    distinct_rows: bool = False,
    converts_tests: bool = True,
    needs_answer: bool = True,
) -> Problems:
    """Read the distinct, usable problems of one source or several. With no tokenizer, lengths are not checked.

    `flag` is named in errors. `--eval-data` also prefers a test split, and ignores a key that the set lacks. With
    `template_is_optional`, a set that lacks the prompt template's columns is read without it. `tools` are the
    schemas for rows that have none. `distinct_rows` is for a reward that sees the row: rows then merge only if all
    their columns are equal. Without `converts_tests`, a list of code tests stays JSON text. Without `needs_answer`,
    a row may lack an answer unless `answer_key` names one.
    """
    require(not (prompt_key and prompt_template), "--prompt-key and --prompt-template both name the prompt; drop one")
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise user_error(f"--encoding {encoding!r} is unknown; give a name such as gbk or cp1251") from None
    chat = prompts.chat_format(chat_template, chat_template_kwargs, continue_final_message, template_date)
    template = PromptTemplate(prompt_template) if prompt_template else None
    converts_tests = converts_tests and answer_key != "none"
    markers = prompts.turn_markers(tokenizer, chat)
    options = Options(prompt_key, answer_key, template, instruction, system_prompt, chat, converts_tests, markers)
    options = replace(options, needs_answer=needs_answer or bool(answer_key))
    known = [*KNOWN_NAMES, *filter(None, [prompt_key, answer_key]), *(template.names if template else ())]
    header_names = {fold(spelling) for name in known for spelling in (name, name.split(".")[0])}

    problems, distinct, reports = _StoredProblems(chat), _Distinct(distinct_rows), []
    chat_flags = {"continues": chat.continues, "kwargs": chat.kwargs, "template": chat.template}
    fingerprint = hashlib.sha256(b"" if chat == ChatFormat() else json.dumps(chat_flags, sort_keys=True).encode())
    is_long = prompts.length_check(tokenizer, max_prompt_tokens, chat)
    names = sources.short_names([source] if isinstance(source, str) else source)
    origins = set()
    for given, name in names.items():
        report = Report()
        origin = Source(given, flag, header_names, report.add_unread_repeat, encoding)
        for place, identity, problem in distinct.among(_parse(origin, options, template_is_optional, report), report):
            problem.tools = problem.tools or tools
            if is_long(problem):
                report.add(long_prompts, place)
                if long_prompts == "drop":
                    continue
            report.add_kept(problem, place, markers)
            problems.append(problem, name)
            fingerprint.update(identity)
        has_problems = report.kept or (problems and report.counts["repeated"] == report.rows > 0)
        if not has_problems or not report.columns_used["answer"]:
            report.refuse(origin, max_prompt_tokens, prompt_key, answer_key)
        if report.counts["repeated"] and (report.unused or report.unused_numbers) and not distinct_rows:
            origin.notes.append("repeats may differ in other columns; prepare.py --distinct-rows keeps those that do")
        reports.append(report.text(origin, max_prompt_tokens))
        path = given.removesuffix(f":{origin.split}")
        origins.add((os.path.realpath(os.path.expanduser(path)), origin.split))
    problems.flush()
    short, digest = list(names.values()), fingerprint.hexdigest()[:16]
    return Problems("+".join(short), problems, "\n".join(reports), digest, short, frozenset(origins))


def _parse(
    source: Source, options: Options, template_is_optional: bool, report: Report
) -> Iterator[tuple[str, Problem]]:
    """Yield a problem for each row that has a prompt and an answer."""
    rows = sources.read(source)
    head = list(itertools.islice(rows, 100))
    if source.is_evaluation:
        answer_key = "none" if options.answer_key == "none" else if_present(options.answer_key, head)
        options = replace(options, prompt_key=if_present(options.prompt_key, head), answer_key=answer_key)
    if options.template and template_is_optional and head and not _fits(options.template, head[0][1]):
        source.notes.append("warning: it lacks the columns of --prompt-template, so the usual ones are read")
        options = replace(options, template=None)
    filled = {name for _, row in head for name, cell in row.items() if cell not in (None, "")}
    empty, is_named = {name for _, row in head for name in row} - filled, bool(options.prompt_key or options.template)

    @functools.lru_cache(maxsize=1024)
    def layout(names: tuple[str, ...]) -> tuple[Columns, list[str]]:
        """The meaning of these columns, and a list of those that have been empty so far."""
        report.columns_seen.update(dict.fromkeys(names))
        return match_columns(names, options.prompt_key, options.answer_key, is_named, empty), list(names)

    unasked = []
    for place, row in itertools.chain(head, rows):
        try:
            columns, unseen = layout(tuple(row))
            problem, notes = read_row(row, columns, options)
            if source.is_evaluation and not problem and "prompt" in dict(notes):  # it counts even without an answer
                problem, notes = read_row(row, columns, replace(options, needs_answer=False))
                notes = [(kind, name) for kind, name in notes if kind != "answer"]
            elif source.is_evaluation and not problem and "answer" in dict(notes):
                unasked.append(place)
            report.add_row(place, notes)
            if problem and (report.rows <= _CLOSELY_READ_ROWS or (unseen and any(map(row.get, unseen)))):
                report.add_unused(row, problem.prompt, dict(notes), columns, options.template)
                unseen[:] = [name for name in unseen if not row[name]]
        except (ValueError, TypeError, RecursionError) as error:
            source.fail(f"{place}: {error}", "fix it, or name other columns with --prompt-key and --answer-key")
        if problem:
            problem.prompt = with_system(problem.prompt, options) if options.system_prompt else problem.prompt
            yield place, problem
    if unasked and report.columns_used["prompt"]:
        source.fail(f"{unasked[0]} has an answer but no prompt", "fix or remove it, as a set is scored whole")


def _fits(template: PromptTemplate, row: Row) -> bool:
    try:
        return bool(template.render(row))
    except ValueError:
        return False


class _Distinct:
    """Remembers every prompt and answer, across sources."""

    def __init__(self, by_row: bool) -> None:
        self._by_row = by_row
        self._first_answers: dict[bytes, bytes] = {}
        self._conflicting: set[bytes] = set()

    def among(self, problems: Iterable[tuple[str, Problem]], report: Report) -> Iterator[tuple[str, bytes, Problem]]:
        """Yield the first problem with each prompt, answer and, if it counts, row; and bytes that identify it."""
        for place, problem in problems:
            prompt, answer = short_key(problem.prompt), short_key(problem.answer)
            if problem.tools:
                prompt += short_key({"tools": problem.tools})
            if isinstance(problem.prompt, list) and max(map(len, problem.prompt)) > 2:
                prompt += _other_fields(problem.prompt)
            rest = answer + row_key(problem) if self._by_row else answer
            if prompt not in self._first_answers:
                self._first_answers[prompt] = rest
            elif rest == self._first_answers[prompt] or prompt + rest in self._conflicting:
                report.add("repeated", place)
                continue
            else:
                self._conflicting.add(prompt + rest)
                report.add("other row" if self._first_answers[prompt].startswith(answer) else "conflict", place)
            yield place, prompt + rest, problem


def _other_fields(messages: list[dict[str, Any]]) -> bytes:
    """A key for what a chat template may show besides roles and contents, such as tool calls."""
    fields = [{name: x for name, x in message.items() if x and name not in ("role", "content")} for message in messages]
    return short_key({"fields": to_json_types(fields)}) if any(fields) else b""


def row_key(problem: Problem) -> bytes:
    return short_key(to_json_types(problem.row))


def short_key(value: Prompt | Answer) -> bytes:
    """Return a short stand-in for a prompt or answer: its hash, unless it is shorter than that itself."""
    if isinstance(value, list):
        messages, value = value, ""
        for message in messages:
            value += f"\0{message['role']}\0{message['content']}"
    elif isinstance(value, dict):
        value = json.dumps(value, sort_keys=True)
    text = (value or "").encode()
    return text + b"\0" if len(text) < 15 else hashlib.sha256(text).digest()[:15]


class _Selection(Sequence[Problem]):
    """Some problems of a list, each with its place here as its id."""

    def __init__(self, problems: Sequence[Problem], left_out: set[int]) -> None:
        self._problems = problems
        self._places = array.array("q", (place for place in range(len(problems)) if place not in left_out))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int | slice) -> Any:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[each] for each in selected]
        return replace(self._problems[self._places[selected]], id=selected)


class _StoredProblems(Sequence[Problem]):
    """A list of problems in a temporary file. As dicts in memory they would take 2 kB each."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array.array("q", [0])
        self._unwritten: list[bytes] = []
        weakref.finalize(self, self._file.close)

    def append(self, problem: Problem, source: str) -> None:
        """Add a problem. All are added, and then flushed, before any is read."""
        parts = [problem.prompt, problem.answer, problem.row, problem.tools, source]
        try:
            packed = marshal.dumps(parts)
        except ValueError:  # Converting is slow, so only rows with other than built-in types pay for it here.
            packed = marshal.dumps(to_json_types(parts))
        self._unwritten.append(packed)
        self._offsets.append(self._offsets[-1] + len(packed))
        if len(self._unwritten) == 256:
            self.flush()

    def flush(self) -> None:
        try:
            self._file.write(b"".join(self._unwritten))
            self._file.flush()
        except OSError as error:
            raise user_error(
                f"cannot hold the problems in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with more room"
            ) from None
        self._unwritten.clear()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[each] for each in selected]
        self._file.seek(self._offsets[selected])
        packed = self._file.read(self._offsets[selected + 1] - self._offsets[selected])
        prompt, answer, row, tools, source = marshal.loads(packed)
        return Problem(prompt, answer, to_json_types(row), self._chat, tools, source, selected)
