"""The data report: it accounts for every row of a source, and names the columns that were used and left out."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from plain_rlvr.data.cells import Problem
from plain_rlvr.data.files import Source
from plain_rlvr.data.rows import Notes
from plain_rlvr.data.templates import PromptTemplate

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


class Report:
    """What was found in one source. Dicts with None values are sets that keep their order."""

    def __init__(self, source: Source, max_prompt_tokens: int) -> None:
        self._source, self._limit = source, max_prompt_tokens
        self._rows = self._kept = 0
        self._columns: dict[str, None] = {}
        self.columns_used: dict[str, dict[str, None]] = {"prompt": {}, "answer": {}}
        self._also_read = {"prepared"}  # prepare.py's mark, and the columns that a template or code tests read
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, list[str]] = defaultdict(list)

    def add(self, finding: str, place: str, shown: int = 1) -> None:
        self._counts[finding] += 1
        if self._counts[finding] <= shown:
            self._first_places[finding].append(place)

    def add_columns(self, names: Sequence[str], template: PromptTemplate | None) -> None:
        self._columns.update(dict.fromkeys(names))
        if template:
            self._also_read.update(filter(template.uses, names))

    def add_row(self, place: str, notes: Notes) -> None:
        self._rows += 1
        for kind, name in notes:
            if kind == "finding":
                self.add(name, place)
            elif kind == "tests":
                self._also_read.add(name)
            else:
                self.columns_used["answer" if kind == "answer" else "prompt"][name] = None

    def add_kept(self, problem: Problem, place: str, markers: tuple[str, ...]) -> None:
        """Count a problem, and note what may not be as the user thinks."""
        self._kept += 1
        prompt, answer = problem.prompt, problem.answer
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        end = text[-300:]  # searched without a regex, which would take a tenth of a load's time
        opens_a_turn = "Assistant:" in end or "ASSISTANT:" in end or "### Response" in end or "|>assistant" in end
        if text.lstrip().startswith(markers) and (isinstance(prompt, str) or len(prompt) == 1):
            self.add("templated", place)
        elif opens_a_turn and problem.chat.template != "none":
            self.add("dialogue", place)
        if isinstance(answer, str) and not answer.isalnum():
            if _SPREADSHEET_DAMAGE.fullmatch(answer):
                self.add("suspect", f"{place}: {answer}", shown=3)
            elif len(re.findall(r"\b[a-z]{3,} ", answer)) > 5:
                self.add("worked", f"{place}, column {', '.join(self.columns_used['answer'])}")

    def text(self, reward_sees_row: bool) -> str:
        columns = "; ".join(f"{role} from {', '.join(used)}" for role, used in self.columns_used.items())
        lines = [f"{self._source.name}: {self._kept:,} problems from {self._rows:,} rows", columns]
        lines += dict.fromkeys(self._source.notes)
        unused = self._unused_columns()
        if self._counts["repeated"] and unused and not reward_sees_row:
            lines.append("repeats may differ in other columns; prepare.py --distinct-rows keeps those that do")
        lines += self._findings()
        if unused:
            lines.append(f"unused columns: {', '.join(unused)}")
        return "\n  ".join(lines)

    def require_problems(self, prompt_key: str | None, answer_key: str | None) -> None:
        """Stop with the reason if the source gave no problem. One that only repeats earlier sources is fine."""
        fail = self._source.fail
        if not self._rows:
            fail("has no usable rows: it is empty", "give a file with a question and an answer in each row")
        columns = ", ".join(repr(name[:30]) for name in itertools.islice(self._columns, 20))
        roles = [("prompt", prompt_key, "--prompt-template"), ("answer", answer_key, "--answer-key none")]
        for role, key, other_flag in roles:
            if not self.columns_used[role]:
                wanted = f"column {key!r}" if key else f"the {role} column"
                cause = f"has no usable rows: {wanted} is missing or empty (the columns are {columns})"
                fail(cause, f"name the right one with --{role}-key, or use {other_flag}")
        if not self._kept and self._counts["repeated"] < self._rows:
            fix = "raise --max-prompt-tokens" if self._counts["drop"] else "give each row both a prompt and an answer"
            fail(f"has no usable rows: {'; '.join(self._findings())}", fix)

    def _unused_columns(self) -> list[str]:
        """List the columns of which nothing was read. Reading `reward_model.ground_truth` uses `reward_model`."""
        used = set(self._also_read)
        for name in [*self.columns_used["prompt"], *self.columns_used["answer"]]:
            used.update([name, name.partition(".")[0]])
        return [name for name in self._columns if name and name not in used]

    def _findings(self) -> list[str]:
        lines = []
        for finding, text in _FINDINGS.items():
            if count := self._counts[finding]:
                places = "; ".join(self._first_places[finding])
                lines.append(text.format(f"{count:,} (first: {places})", limit=self._limit))
        return lines
