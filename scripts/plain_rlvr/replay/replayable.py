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
    """The steps after `start`, up to and with `last`."""

    start: int
    last: int
    checkpoint: Path | None
    """That of `start`, or None for the initial model."""
    launches: list[dict[str, Any]]
    """The launch that made each step, as config.json has it."""


class RecordedRun:
    """A run folder, which is only read."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        config = run_config.read_config(self.path)
        self._launches = [*config.get("earlier", []), config]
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
        """The median over the run's steps of a model's gradient norm, or 0 if none is logged."""
        norms = [row.get(f"{model}/grad_norm") for row in run_folder.read_log(self.path / "metrics.jsonl")]
        return statistics.median(list(filter(None, norms)) or [0.0])

    def span(self, step: int) -> Span:
        """How to reach a step, or else an error that names the steps that can be reached."""
        found = self._span(step)
        return found if isinstance(found, Span) else self.refuse(step, found)

    def refuse(self, step: int, reason: str, from_checkpoints: bool = False) -> NoReturn:
        spans = [span for span in map(self._span, self.digests) if isinstance(span, Span)]
        steps = [span.last for span in spans if not from_checkpoints or span.last == span.start + 1]
        raise user_error(f"step {step} cannot be replayed: {reason}. The steps that can be: {_ranges(steps)}")

    def _span(self, step: int) -> Span | str:
        if step not in self.digests:
            return f"the run has recorded only steps {_ranges(list(self.digests))}"
        checkpoints = {n: run_folder.checkpoint_path(self.path, n) for n in run_folder.saved_steps(self.path)}
        start = next((n for n in reversed(checkpoints) if n < step and not self._find_damage(checkpoints[n])), 0)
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
        return Span(start, step, checkpoints[start] if start else None, launches)


def _ranges(steps: list[int]) -> str:
    """Sorted numbers as "1 to 3, 7"."""
    firsts, lasts = ([step for step in steps if step + side not in steps] for side in (-1, 1))
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "none"
