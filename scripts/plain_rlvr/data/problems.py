"""Turn a source's rows into distinct, usable problems, with a report that accounts for every row."""

import array
import functools
import hashlib
import itertools
import json
import marshal
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from plain_rlvr.data import sources
from plain_rlvr.data.cells import Answer, Problem, Prompt, as_answer, as_prompt, to_json_types
from plain_rlvr.data.columns import KNOWN_NAMES, Columns, code_problem, first_filled, if_present, match_columns
from plain_rlvr.data.files import Rows, Source, fold
from plain_rlvr.data.prompts import length_check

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
class Problems:
    name: str
    """Short, for metric keys."""
    problems: Sequence[Problem]
    """In file order."""
    report: str
    fingerprint: str
    """A hash of the prompts and answers, whatever the format they came in."""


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
    names = KNOWN_NAMES + [key for key in (prompt_key, answer_key) if key]
    header_names = {fold(spelling) for name in names for spelling in (name, name.split(".")[0])}
    tally = _Tally()
    origin = Source(source, flag, header_names, on_repeat=tally.add_unread_repeat)
    rows = sources.read(origin)
    if origin.is_evaluation:
        head = list(itertools.islice(rows, 100))
        prompt_key, answer_key = if_present(prompt_key, head), if_present(answer_key, head)
        rows = itertools.chain(head, rows)

    problems = _StoredProblems()
    fingerprint = hashlib.sha256()
    is_long = length_check(tokenizer, max_prompt_tokens)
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
    return Problems(sources.short_name(source), problems, "\n  ".join(lines), fingerprint.hexdigest()[:16])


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
            packed = marshal.dumps(to_json_types(parts))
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
        return Problem(prompt, answer, to_json_types(row))


def _parse(
    source: Source,
    rows: Rows,
    prompt_key: str | None,
    answer_key: str | None,
    instruction: str,
    tally: _Tally,
) -> Iterator[tuple[str, Problem]]:
    """Yield a problem for each row that has a prompt and an answer. Each row may have columns of its own."""

    @functools.lru_cache(maxsize=1024)
    def columns_for(names: tuple[str, ...]) -> Columns:
        columns = match_columns(names, prompt_key, answer_key)
        tally.columns_seen.update(dict.fromkeys(names))
        return columns

    for place, row in rows:
        tally.rows += 1
        try:
            columns = columns_for(tuple(row))
            prompt_column, value = first_filled(row, columns.prompt)
            answer_column, reference = first_filled(row, columns.answer)
            prompt, answer = as_prompt(value), as_answer(reference, answer_column)
            if not answer and columns.code:
                prompt, answer, answer_column = code_problem(prompt, value, row, columns.code)
        except (ValueError, RecursionError) as error:
            source.fail(f"{place}: {error}", "fix it, or name other columns with --prompt-key and --answer-key")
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
        prompt, answer = short_key(problem.prompt), short_key(problem.answer)
        if prompt not in first_answers:
            first_answers[prompt] = answer
        elif answer == first_answers[prompt] or prompt + answer in conflicting:
            tally.add("repeated", place)
            continue
        else:
            conflicting.add(prompt + answer)
            tally.add("conflict", place)
        yield place, prompt + answer, problem


def short_key(value: Prompt | Answer) -> bytes:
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
    advice = "raise --max-prompt-tokens" if tally.counts["drop"] else "give each row both a prompt and an answer"
    source.fail(f"has no usable rows: {'; '.join(findings)}", advice)
