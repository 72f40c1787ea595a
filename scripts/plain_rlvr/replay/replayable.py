"""Which steps of a run can be replayed, from where, and why the others cannot."""

import functools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from plain_rlvr.console import require, user_error
from plain_rlvr.storage import atomic, run_config, run_folder, tensor_files


@dataclass(frozen=True)
class Span:
    """The steps from `start` + 1 to `last`."""

    start: int
    last: int
    checkpoint: Path | None
    """The checkpoint of `start`, or None for the initial model."""
    launches: list[dict[str, Any]]
    """The launch that made each step, as config.json has it."""


class RecordedRun:
    """A run folder, which is only read."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._launches = run_config.launches(run_config.read_config(self.path))
        self._find_damage = functools.cache(atomic.find_damage)
        self.digests = {row["step"]: row for row in run_folder.read_log(self.path / "digests.jsonl")}
        require(
            self.digests,
            f"no step of {path} can be replayed: it has not finished one, or an earlier release made it. The steps "
            "that this release adds to it can be",
        )

    def read(self, step: int) -> dict[str, Any]:
        return tensor_files.load_nested(run_folder.record_path(self.path, step) / "record.json")

    def usual_norm(self, model: str) -> float:
        """Return the median over the run's steps of a model's gradient norm, or 0 if none is logged."""
        norms = [row.get(f"{model}/grad_norm") for row in run_folder.read_log(self.path / "metrics.jsonl")]
        return statistics.median([norm for norm in norms if norm] or [0.0])

    def span(self, step: int) -> Span:
        """Find the steps that lead from a checkpoint to `step`. If there are none, refuse."""
        found = self._span(step)
        return found if isinstance(found, Span) else self.refuse(step, found)

    def refuse(self, step: int, reason: str, from_checkpoints: bool = False) -> NoReturn:
        """Name the steps that can be replayed instead. With `from_checkpoints`, only those that follow one directly."""
        steps = []
        for span in map(self._span, self.digests):
            if isinstance(span, Span) and (span.last == span.start + 1 or not from_checkpoints):
                steps.append(span.last)
        raise user_error(f"step {step} cannot be replayed: {reason}. The steps that can be: {_ranges(steps)}")

    def _span(self, step: int) -> Span | str:
        """Return the span that ends in `step`, or the reason why there is none."""
        if step not in self.digests:
            return f"the run has recorded only steps {_ranges(list(self.digests))}"
        start = self._intact_checkpoint_before(step)
        launches: list[dict[str, Any]] = []
        for needed in range(step, start, -1):
            folder = run_folder.record_path(self.path, needed)
            which = "its record" if needed == step else f"the record of step {needed}, which leads up to it,"
            if needed not in self.digests:
                return f"no intact checkpoint lies before it, and step {needed} has no record"
            if not folder.exists():
                return f"{which} was not kept, as it would be under --keep-rollouts all"
            if damage := self._find_damage(folder):
                return f"{which} is damaged ({damage})"
            launches.insert(0, self._launches[atomic.read_json(folder / "launch.json")])
            if not run_config.trains_alike(launches[0], launches[-1]):
                return f"step {needed}, which leads up to it, was made with other settings or source"
        if not launches[-1]["script"]:
            return "its script was not run from a file"
        checkpoint = run_folder.checkpoint_path(self.path, start) if start else None
        return Span(start, step, checkpoint, launches)

    def _intact_checkpoint_before(self, step: int) -> int:
        for saved in reversed(run_folder.saved_steps(self.path)):
            if saved < step and not self._find_damage(run_folder.checkpoint_path(self.path, saved)):
                return saved
        return 0


def _ranges(steps: list[int]) -> str:
    """Write sorted numbers as "1 to 3, 7"."""
    firsts = [step for step in steps if step - 1 not in steps]
    lasts = [step for step in steps if step + 1 not in steps]
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "none"
