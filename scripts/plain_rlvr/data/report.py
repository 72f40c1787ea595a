"""The data report: it accounts for every row of a source, and names the columns that were used and left out."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from plain_rlvr.data.cells import Problem, Prompt, as_messages, as_text
from plain_rlvr.data.columns import Columns
from plain_rlvr.data.files import Row, Source
from plain_rlvr.data.rows import Notes
from plain_rlvr.data.templates import PromptTemplate, as_flag, placeholder

_FINDINGS = {
    "repeated": "repeated rows, merged: {}",
    "no prompt": "rows with no prompt, dropped: {}",
    "no answer": "rows with no answer, dropped: {}",
    "drop": "prompts over --max-prompt-tokens {limit}, dropped: {}",
    "cut": "prompts over --max-prompt-tokens {limit}, truncated on the left: {}",
    "conflict": "prompts repeated with a different answer, kept with each answer: {}",
    "other row": "repeats that differ in a column that the reward can see, kept: {}; if it is only an index, remove it",
    "reply": "final assistant messages, removed: {}; --continue-final-message keeps them as the response's start",
    "index": "answers read as the index of a choice, counted from 0: {}",
    "templated": "prompts that are already templated, used as they are: {}",
    "dialogue": "warning: prompts that hold a whole dialogue, templated again: {}; see --chat-template none",
    "worked": "warning: answers that are a whole worked solution: {}; name the final answer with --answer-key",
    "suspect": "answers that look like a decimal comma or a spreadsheet's date or error, kept as written: {}",
}
_SPREADSHEET_DAMAGE = re.compile(
    r"-?(?!\d{1,3},\d{3}$)[\d.]+,\d+|-?0,\d+|\d\.\d+E\+\d\d|\d\d?-[A-Z][a-z]{2}|#[A-Z/0]+[!?]|#N/A"
)


@dataclass
class Report:
    """What was found in one source. Dicts with None values are sets that keep their order."""

    rows: int = 0
    kept: int = 0
    columns_seen: dict[str, None] = field(default_factory=dict)
    columns_used: dict[str, dict[str, None]] = field(default_factory=lambda: {"prompt": {}, "answer": {}})
    unused: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each column of unused text, an example and a template that would use it."""
    unused_numbers: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, list[str]] = field(default_factory=lambda: {finding: [] for finding in _FINDINGS})

    def add(self, finding: str, place: str, shown: int = 1) -> None:
        self.counts[finding] += 1
        if self.counts[finding] <= shown:
            self.first_places[finding].append(place)

    def add_row(self, place: str, notes: Notes) -> None:
        self.rows += 1
        for kind, name in notes:
            if kind == "finding":
                self.add(name, place)
            else:
                self.columns_used["answer" if kind == "answer" else "prompt"][name] = None

    def add_unread_repeat(self, place: str) -> None:
        self.rows += 1
        self.add("repeated", place)

    def add_kept(self, problem: Problem, place: str, markers: tuple[str, ...]) -> None:
        """Count a problem, and note what may not be as the user thinks."""
        self.kept += 1
        prompt, answer = problem.prompt, problem.answer
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        if text.lstrip().startswith(markers) and (isinstance(prompt, str) or len(prompt) == 1):
            self.add("templated", place)
        elif _has_turn_of_the_model(text) and problem.chat.template != "none":
            self.add("dialogue", place)
        if isinstance(answer, str) and not answer.isalnum():
            if _SPREADSHEET_DAMAGE.fullmatch(answer):
                self.add("suspect", f"{place}: {answer}", shown=3)
            elif len(re.findall(r"\b[a-z]{3,} ", answer)) > 5:
                self.add("worked", f"{place}, column {', '.join(self.columns_used['answer'])}")

    def add_unused(
        self, row: Row, prompt: Prompt, noted: dict[str, str], columns: Columns, template: PromptTemplate | None
    ) -> None:
        """Record each text of the row that is in neither prompt nor answer, with a template that would add it."""
        shown = "\n".join(message["content"] for message in as_messages(prompt))
        prompt_path, answer_column = columns.prompt.get(noted["prompt"], [noted["prompt"]]), noted.get("answer", "")
        used = [*self.columns_used["prompt"], answer_column, *answer_column.split(", "), "prepared"]
        used += columns.code.values() if answer_column in columns.code.values() else []
        for path, value in _texts(row, [], used):
            name, text = ".".join(path), as_text(value)
            if name in self.unused or text in shown or (template and template.uses(path)):
                continue
            if re.fullmatch(r"-?[\d.]+|true|false", text):
                self.unused_numbers[name] = None
                continue
            inner = [] if isinstance(prompt, str) else ["-1", "content"]
            question = template.text if template else placeholder(prompt_path + inner)
            # A template turns off the automatic story, input and choices, so it has to name their columns too.
            after = [*columns.after, *filter(None, [columns.choices]), *columns.lettered.values()]
            before, after = ([placeholder([x]) for x in names if x in used] for names in (columns.before, after))
            self.unused[name] = text, " ".join([placeholder(path), *before, question, *after])

    def text(self, source: Source, limit: int) -> str:
        columns = "; ".join(f"{role} from {', '.join(used)}" for role, used in self.columns_used.items())
        lines = [f"{source.name}: {self.kept:,} problems from {self.rows:,} rows", columns]
        lines += [*dict.fromkeys(source.notes), *self._findings(limit)]
        for name, (example, template) in self.unused.items():
            lines.append(f"unused column {name}, as in {example[:30]!r}; to add it: {as_flag(template)}")
        if numbers := [name for name in self.unused_numbers if name not in self.unused]:
            lines.append(f"unused numbers, which --prompt-template can add too: {', '.join(numbers)}")
        return "\n  ".join(lines)

    def refuse(self, source: Source, limit: int, prompt_key: str | None, answer_key: str | None) -> NoReturn:
        """Stop with the reason why no problem is left."""
        if not self.rows:
            source.fail("has no usable rows: it is empty", "give a file with a question and an answer in each row")
        columns = ", ".join(repr(name[:30]) for name in itertools.islice(self.columns_seen, 20))
        for role, key, other in [
            ("prompt", prompt_key, "--prompt-template"),
            ("answer", answer_key, "--answer-key none"),
        ]:
            if not self.columns_used[role]:
                wanted = f"column {key!r}" if key else f"the {role} column"
                source.fail(
                    f"has no usable rows: {wanted} is missing or empty (the columns are {columns})",
                    f"name the right one with --{role}-key, or use {other}",
                )
        advice = "raise --max-prompt-tokens" if self.counts["drop"] else "give each row both a prompt and an answer"
        source.fail(f"has no usable rows: {'; '.join(self._findings(limit))}", advice)

    def _findings(self, limit: int) -> list[str]:
        return [
            text.format(f"{self.counts[finding]:,} (first: {'; '.join(self.first_places[finding])})", limit=limit)
            for finding, text in _FINDINGS.items()
            if self.counts[finding]
        ]


def _texts(value: Any, path: list[str], used: list[str]) -> Iterator[tuple[list[str], Any]]:
    """The paths in a row, apart from the used ones, that lead to a value."""
    if path and ".".join(path) in used:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, [*path, str(key)], used)
    elif value not in (None, "", []) and not isinstance(value, bytes):
        yield path, value


def _has_turn_of_the_model(text: str) -> bool:
    """Whether a prompt ends by opening the model's turn. A regular expression would take a tenth of a load's time."""
    end = text[-300:]
    return "Assistant:" in end or "ASSISTANT:" in end or "### Response" in end or "|>assistant" in end
