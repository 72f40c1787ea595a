"""When a checkpoint is written, and how. All ranks write, and a folder gets its name only once it is complete.

A checkpoint always holds the last finished step. It is written

1. after every --save-every steps, once the step has been evaluated (`save_if_due`);
2. before the run's last step, so that replay.py can check that step on any machine (`save_if_due`);
3. at the end of the run, after a signal, and when the script calls `run.stop` (`save`);
4. when the script's loop fails or is left on all ranks (`save_after_failure`).

From a step's first update until its `run.end_step`, the weights belong to no step, and nothing is written.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from plain_rlvr.console import require, say, warn
from plain_rlvr.distributed.ranks import Ranks
from plain_rlvr.model.model import Model
from plain_rlvr.settings import Args
from plain_rlvr.storage import atomic, tensor_files
from plain_rlvr.storage.run_folder import RunFolder, checkpoint_path


class Checkpointer:
    """Holds all but the weights of the last finished step, and knows whether the weights are still that step's."""

    def __init__(
        self, folder: RunFolder, args: Args, ranks: Ranks, models: Mapping[str, Model], saved_step: int | None
    ) -> None:
        self._folder, self._args, self._ranks, self._models = folder, args, ranks, models
        self._saved_step = saved_step
        self._is_checkable = args.keep_rollouts != "none"
        self._step = 0
        self._unsaved: dict[str, Any] = {}  # the step's JSON files, until a first try to save them
        self._is_updated = True  # whether an optimizer has stepped since the step finished, or none has finished
        self._updates_from = 0  # the models' calls of `update_from` when the step finished

    def step_finished(
        self, step: int, state: dict[str, Any], metrics: dict[str, Any], origins: Any, backlog: Any
    ) -> None:
        """Take a copy of the run's state, since sampling for the next step changes it before the weights change."""
        self._step, self._is_updated, self._updates_from = step, False, self._count_updates_from()
        self._metrics = dict(metrics)
        progress = {"state": tensor_files.snapshot(state), "metrics": self._metrics, "origins": origins}
        self._unsaved = {"progress": progress, "backlog": backlog} if step != self._saved_step else {}

    def evaluation_finished(self, scores: dict[str, float]) -> None:
        """Add the step's scores. A checkpoint without them is evaluated again when it is resumed."""
        self._metrics |= scores

    def weights_changed(self) -> None:
        self._is_updated = True

    def require_no_late_update_from(self) -> None:
        require(
            self._is_updated or self._holds_the_step(),
            "call update_from before run.end_step, so that the step's checkpoint holds its result",
        )

    def save_if_due(self) -> None:
        if self._is_regular(self._step) or (self._is_checkable and self._step == self._args.steps - 1):
            self.save()

    def save(self, prune: bool = True) -> bool:
        """Write the last finished step unless it is on disk. Return whether the present weights are now saved."""
        files, self._unsaved = self._unsaved, {}
        if not all(self._ranks.gather(self._holds_the_step())):
            return False
        if files:
            write(self._folder, self._step, files, self._models.values(), self._ranks)
            self._saved_step = self._step
            # After a gradient that was not finite, the older checkpoints may be the last good ones.
            has_skipped = any(self._metrics.get(f"{name}/skipped_updates") for name in self._models)
            if prune and not has_skipped:
                self._folder.prune(self._number_to_keep())
        return self._saved_step == self._step

    def save_after_failure(self, free_memory: Callable[[], None]) -> None:
        """Save a trained step if all ranks get here within 10 seconds. Older checkpoints stay."""
        try:
            if self._unsaved and self._step > 0 and self._ranks.all_arrive("leaving", seconds=10):
                free_memory()
                if self.save(prune=False):
                    say(f"Step {self._step} is saved in {self._args.out}; the same command resumes.")
        except (Exception, SystemExit) as error:  # it must not hide the first failure
            warn(f"step {self._step} could not be saved ({error})")

    def _is_regular(self, step: int) -> bool:
        return self._args.save_every > 0 and step % self._args.save_every == 0

    def _number_to_keep(self) -> int:
        """A finished run keeps the checkpoint before its last step, and that takes no regular one's place."""
        if self._is_checkable and self._step == self._args.steps:
            return max(2, self._args.keep_checkpoints + (not self._is_regular(self._step - 1)))
        return self._args.keep_checkpoints

    def _holds_the_step(self) -> bool:
        return not self._is_updated and self._updates_from == self._count_updates_from()

    def _count_updates_from(self) -> int:
        return sum(model.times_updated_from for model in self._models.values())


def write(run: RunFolder, step: int, files: dict[str, Any], models: Iterable[Model], ranks: Ranks) -> None:
    """Write the weights that change, their optimizer state, and each value in `files` as NAME.json."""
    with writing_together(run, checkpoint_path(run.path, step), step, ranks) as (folder, checksums):
        for name, value in files.items():
            if ranks.rank == 0 and value:
                tensor_files.save_nested(value, folder / f"{name}.json")
        for model in _changing(models):
            optimizer = model.optimizer if model.trains else None
            tensors = tensor_files.training_state(model.changing_weights(), optimizer)
            checksums |= tensor_files.save(tensors, folder, model.name)


def load(run: Path, step: int, models: Iterable[Model]) -> dict[str, Any]:
    """Read a checkpoint back into the models, and return its files "progress" and, if there is one, "backlog"."""
    folder = checkpoint_path(run, step)
    for model in _changing(models):
        optimizer = model.optimizer if model.trains else None
        tensor_files.load_training_state(folder, model.name, model.changing_weights(), optimizer)
    paths = [folder / "progress.json", folder / "backlog.json"]
    return {path.stem: tensor_files.load_nested(path) for path in paths if path.exists()}


def restore_state(state: dict[str, Any], saved: dict[str, Any]) -> None:
    """Put a checkpoint's values into `run.state`. A tensor is filled in place, so other names for it stay valid."""
    for name, value in saved.items():
        present = state.get(name)
        if isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor):
            require(
                present.shape == value.shape,
                f"run.state[{name!r}] has the shape {list(present.shape)}, but {list(value.shape)} in the checkpoint; "
                "restore what its shape depends on, or choose another --out",
            )
            present.detach().copy_(value)
        else:
            state[name] = value


@contextmanager
def writing_together(run: RunFolder, path: Path, step: int, ranks: Ranks) -> Iterator[tuple[Path, dict[str, str]]]:
    """Give every rank a temporary folder, and a dict for its files' checksums. Afterwards the folder becomes `path`."""
    with run.writing(path):
        temporary = str(atomic.begin(path)) if ranks.rank == 0 else None
        checksums: dict[str, str] = {}
        yield Path(ranks.gather(temporary)[0]), checksums
        for of_rank in ranks.gather(checksums):
            checksums |= of_rank
        if ranks.rank == 0:
            run.require_lock()
            atomic.commit(path, step, checksums)


def inspect_on_first_rank(ranks: Ranks, inspect: Callable[[atomic.FindDamage], Any]) -> Any:
    """Run `inspect` on rank 0, and give every rank its JSON result.

    `inspect` gets a function that checks a folder's checksums. The other ranks wait meanwhile, and each reads a share
    of the files whenever rank 0 calls that function.
    """

    def check_together(files: Sequence[Any]) -> list[str | None]:
        ranks.gather({"files": files})
        return ranks.share_out(atomic.check_files, files)

    if ranks.rank == 0:
        result = inspect(lambda folder: atomic.find_damage(folder, check_together))
        return ranks.gather({"result": result})[0]["result"]
    while "files" in (message := ranks.gather(None)[0]):
        ranks.share_out(atomic.check_files, message["files"])
    return message["result"]


def _changing(models: Iterable[Model]) -> list[Model]:
    return [model for model in models if model.here and (model.trains or model.moves)]
