"""Which steps of a run can be replayed, from where, and why the others cannot."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from plain_rlvr.console import require, user_error
from plain_rlvr.storage import atomic, run_config, run_folder, tensor_files
from plain_rlvr.train import recorder

_NOT_KEPT = "was not kept, as it would be under --keep-rollouts all"
_LAUNCH_KEYS = """
    settings script reward_file source source_version flags cwd threads ranks layout machine task contents origins
    project versions
"""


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
        self.launches = run_config.launches(run_config.read_config(self.path))
        self._damage: dict[Path, str | None] = {}  # of the folders whose checksums have been read
        self._metrics = {row["step"]: row for row in run_folder.read_log(self.path / "metrics.jsonl")}
        self.digests = {row["step"]: row for row in run_folder.read_log(self.path / "digests.jsonl")}
        require(
            self.digests,
            f"no step of {path} can be replayed: it has not finished one, or an earlier release made it. The steps "
            "that this release adds to it can be",
        )

    def read(self, step: int) -> dict[str, Any]:
        """Read a step's record, which must have the digests that the run logged for it."""
        record = tensor_files.load_nested(run_folder.record_path(self.path, step) / "record.json")
        for stage, digest in recorder.digests(record).items():
            logged = self.digests[step].get(stage)
            require(logged, f"the line of step {step} in {self.path / 'digests.jsonl'} lacks `{stage}`; restore it")
            require(logged == digest, f"step {step} disagrees: its record has other {stage} than digests.jsonl names")
        return record

    def figures(self, step: int) -> dict[str, float | None]:
        """Return the metrics of a step's evaluation, if it had one."""
        return {name: value for name, value in self._metrics.get(step, {}).items() if name.startswith("eval/")}

    def read_evaluation(self, step: int) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Read the launch that evaluated a step, and the groups of each set. Earlier releases did not record them."""
        folder = run_folder.record_path(self.path, step) / "evaluation"
        if not folder.exists():
            return None
        require(not self._find_damage(folder), f"{folder} is damaged ({self._damage[folder]}); restore or delete it")
        return self._launch_of(folder), tensor_files.load_nested(folder / "record.json")["sets"]

    def checkpoint(self, step: int) -> Path | None:
        """Return a step's checkpoint, if it has an intact one."""
        folder = run_folder.checkpoint_path(self.path, step)
        return None if self._find_damage(folder) else folder

    @contextmanager
    def explaining_pruning(self) -> Iterator[None]:
        """Name the cause if something fails after a run that is still training has deleted files that were read."""
        try:
            yield
        except (Exception, SystemExit):
            gone = [folder for folder, damage in self._damage.items() if not damage and not folder.exists()]
            require(not gone, f"{min(gone, default='')} was pruned during the replay; check a later step, or a copy")
            raise

    def usual_norm(self, model: str) -> float:
        """Return the median over the run's steps of a model's gradient norm, or 0 if none is logged."""
        norms = [row.get(f"{model}/grad_norm") for row in self._metrics.values()]
        return statistics.median([norm for norm in norms if norm] or [0.0])

    def span(self, step: int) -> Span:
        """Find the steps that lead from a checkpoint to `step`. If there are none, refuse."""
        found = self._span(step)
        return found if isinstance(found, Span) else self.refuse(step, found)

    def refuse(self, step: int, reason: str, from_checkpoints: bool = False) -> NoReturn:
        """Name the steps that can be replayed instead. With `from_checkpoints`, only those that follow one directly."""
        saved = [0, *filter(self._has_checkpoint, run_folder.saved_steps(self.path))]
        launches: dict[int, dict[str, Any]] = {}  # of the steps that can be replayed
        for candidate in sorted(self.digests):
            folder, before = run_folder.record_path(self.path, candidate), launches.get(candidate - 1)
            with suppress(OSError, ValueError):  # it has been pruned, or is damaged
                launch = self._launch_of(folder)
                follows = before and not from_checkpoints and run_config.trains_alike(before, launch)
                if not self._damage.get(folder) and launch["script"] and (follows or candidate - 1 in saved):
                    launches[candidate] = launch
        raise user_error(f"step {step} cannot be replayed: {reason}. The steps that can be: {_ranges(list(launches))}")

    def _span(self, step: int) -> Span | str:
        """Return the span that ends in `step`, or the reason why there is none."""
        if step not in self.digests:
            return f"the run has recorded only steps {_ranges(list(self.digests))}"
        if not run_folder.record_path(self.path, step).exists():  # known without reading a checkpoint
            return f"its record {_NOT_KEPT}"
        earlier = (saved for saved in reversed(run_folder.saved_steps(self.path)) if saved < step)
        start = next(filter(self.checkpoint, earlier), 0)
        launches: list[dict[str, Any]] = []
        for needed in range(step, start, -1):
            folder = run_folder.record_path(self.path, needed)
            which = "its record" if needed == step else f"the record of step {needed}, which leads up to it,"
            if needed not in self.digests:
                return f"no intact checkpoint lies before it, and step {needed} has no record"
            if not folder.exists():
                return f"{which} {_NOT_KEPT}"
            if damage := self._find_damage(folder):
                return f"{which} is damaged ({damage})"
            launches.insert(0, self._launch_of(folder))
            if not run_config.trains_alike(launches[0], launches[-1]):
                return f"step {needed}, which leads up to it, was made with other settings or source"
        if not launches[-1]["script"]:
            return "its script was not run from a file"
        checkpoint = run_folder.checkpoint_path(self.path, start) if start else None
        return Span(start, step, checkpoint, launches)

    def _launch_of(self, record: Path) -> dict[str, Any]:
        launch = self.launches[atomic.read_json(record / "launch.json")]
        missing = [key for key in _LAUNCH_KEYS.split() if key not in launch]
        require(not missing, f"{self.path / 'config.json'} lacks `{'`, `'.join(missing)}`; restore it")
        return launch

    def _find_damage(self, folder: Path) -> str | None:
        if folder not in self._damage:
            self._damage[folder] = atomic.find_damage(folder)
        return self._damage[folder]

    def _has_checkpoint(self, step: int) -> bool:
        """Go by the damage that is known already, since reading all of a run's checksums could take an hour."""
        return not self._damage.get(run_folder.checkpoint_path(self.path, step))


def _ranges(steps: list[int]) -> str:
    """Write sorted numbers as "1 to 3, 7"."""
    firsts = [step for step in steps if step - 1 not in steps]
    lasts = [step for step in steps if step + 1 not in steps]
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "none"
