"""The run folder: its settings, logs and checkpoints, kept whole whenever the run is killed. See docs/runs.md."""

import dataclasses
import fcntl
import importlib.metadata
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plain_rlvr import COMMANDS
from plain_rlvr.console import flag, warn

FORMAT_VERSION = 1

_PACKAGES = ["torch", "transformers", "peft", "datasets", "vllm", "math-verify", "numpy", "tyro", "wandb"]
_CONTENTS = ["metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "checkpoints", "model", "adapter"]
# A run may resume with other values of these. Data and reward are compared by content, not by name.
_FREE_SETTINGS = """
    preset out steps data prompt_key answer_key prompt_template chat_template reward reward_timeout reward_workers
    eval_data eval_samples eval_top_p eval_every eval_problems
    save_every keep_checkpoints save_dtype accept_changes track wandb_project plot dry_run plan_for
    engine parallel nproc critic_ranks micro_batch_tokens tensor_parallel vllm_share activation_checkpointing offload
    max_logprob_gap rank_timeout
"""


class RunFolder:
    """A run folder, locked for the one process that writes to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._wandb: Any = None
        if not (path / "config.json").exists() and any(os.path.exists(path / name) for name in _CONTENTS):
            raise SystemExit(f"error: {path} holds files that a run would replace, but no run; choose another --out")
        with explaining_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system lifts it when this process ends
        except BlockingIOError:
            raise SystemExit(f"error: another run is using {path}; stop it, or choose another --out") from None
        except OSError as error:  # some cluster file systems have no locks
            warn(f"cannot lock {path} ({error.strerror}); start only one run in it")

    def open(self, args: Any, contents: dict[str, str]) -> tuple[int | None, bool]:
        """Record this launch. Return the step of the newest good checkpoint, and whether model/ is of that step.

        `args` is a script's settings, and `contents` holds fingerprints of what else decides the run.
        """
        config = {"format_version": FORMAT_VERSION, "settings": vars(args), "contents": contents, **_provenance()}
        config = _as_json(config)
        with explaining_write_errors(self._path):
            if (self._path / "config.json").exists():
                config["earlier"] = self._compare(read_config(self._path), config, args)
            for leftover in [*self._path.glob(".*.aside"), *self._path.glob("checkpoints/.*.aside")]:
                shutil.rmtree(leftover)
            step = self._newest_good_step()
            _replace_json(self._path / "config.json", config)
        self._settings = config["settings"]
        with suppress(OSError, ValueError, KeyError):
            return step, _read_json(self._path / "model/manifest.json")["step"] == step
        return step, False

    def _compare(self, old: dict[str, Any], new: dict[str, Any], args: Any) -> list[dict[str, Any]]:
        """Refuse changes that would alter the run, and return the records of earlier launches that differ."""
        changes = []
        for field in dataclasses.fields(args):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            before = old["settings"].get(field.name, _as_json(default))  # a flag newer than the run had its default
            if field.name not in _FREE_SETTINGS.split() and before != new["settings"][field.name]:
                changes.append(f"{flag(field.name)} was {before!r}, now {new['settings'][field.name]!r}")
        changes += [f"{name} differs" for name, value in new["contents"].items() if old["contents"].get(name) != value]
        has_trained = any(saved_steps(self._path)) or any(row["step"] for row in read_log(self._path / "metrics.jsonl"))
        if changes and not has_trained:  # nothing can be lost, so begin anew
            shutil.rmtree(self._path / "checkpoints", ignore_errors=True)
            (self._path / "wandb.json").unlink(missing_ok=True)
        elif changes and not args.accept_changes:
            raise SystemExit(
                f"error: {self._path} holds a run with other settings: {'; '.join(changes)}. "
                "Choose another --out, or add --accept-changes to go on with the new ones"
            )
        earlier = old.pop("earlier", [])
        return earlier if old == new else [*earlier, old]

    def _newest_good_step(self) -> int | None:
        damaged: list[Path] = []
        for step in reversed(saved_steps(self._path)):
            checkpoint = checkpoint_path(self._path, step)
            if not (damage := find_damage(checkpoint)):
                for path in damaged:
                    path.rename(path.with_name(f"damaged_{path.name}_{uuid.uuid4().hex[:6]}"))
                return step
            warn(f"{checkpoint} is damaged ({damage}), so it is not used")
            damaged.append(checkpoint)
        if damaged:
            raise SystemExit(f"error: every checkpoint in {self._path} is damaged; restore one, or use another --out")
        return None

    def start_logs(self, step: int, evaluated: bool) -> None:
        """Cut the logs back to a checkpoint. That step's own metrics line is then written again."""
        last_kept = {"metrics.jsonl": step - 1, "samples.jsonl": step, "eval_samples.jsonl": step - (not evaluated)}
        for name, last in last_kept.items():
            with explaining_write_errors(self._path / name), (self._path / name).open("ab+") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line, row in _whole_lines(file) if row["step"] <= last))
        if self._settings["track"]:
            self._start_wandb()

    def _start_wandb(self) -> None:
        import wandb

        path = self._path / "wandb.json"
        self._tracked: dict[str, Any] = _read_json(path) if path.exists() else {"id": uuid.uuid4().hex[:12], "step": -1}
        _replace_json(path, self._tracked)
        try:
            self._wandb = wandb.init(
                project=self._settings["wandb_project"],
                name=self._path.resolve().name,
                id=self._tracked["id"],
                resume="allow",
                config=self._settings,
                allow_val_change=True,
                dir=self._path,
            )
        except wandb.Error as error:
            raise SystemExit(f"error: --track: {error}. Run `wandb login`, or set WANDB_MODE=offline") from None

    def append(self, name: str, step: int, rows: list[dict[str, Any]]) -> None:
        """Add lines to one of the logs."""
        with explaining_write_errors(self._path / name), (self._path / name).open("a") as file:
            file.writelines(json.dumps({"step": step, **row}) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        """Write a step's metrics."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.append("metrics.jsonl", step, [{name: finite.get(name) for name in sorted(metrics)}])
        if self._wandb and step > self._tracked["step"]:  # wandb cannot take back steps that a resume repeats
            self._wandb.log(finite, step=step, commit=True)
            self._tracked["step"] = step
            with explaining_write_errors(self._path):
                _replace_json(self._path / "wandb.json", self._tracked)

    def prune(self, keep: int) -> None:
        """Remove all but the newest checkpoints on disk, whichever launch wrote them."""
        for step in saved_steps(self._path)[:-keep]:
            _remove(checkpoint_path(self._path, step))

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()
            self._wandb = None
        self._lock.close()


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message, and free what was written of `path`."""
    try:
        yield
    except OSError as error:
        shutil.rmtree(_aside(path.resolve(), "new"), ignore_errors=True)
        raise SystemExit(
            f"error: cannot write {path}: {error.strerror or error}. Earlier checkpoints are intact; "
            "free some space or fix the permissions and run the same command again, or choose another --out"
        ) from None


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step}"


def begin(path: Path) -> Path:
    """Make the folder in which `path` is written until it is whole."""
    aside = _aside(path, "new")
    aside.mkdir(parents=True)
    return aside


def commit(path: Path, step: int, checksums: dict[str, str]) -> None:
    """Give the folder from `begin` its name. `checksums` has those files that were sealed as they were written."""
    aside = _aside(path, "new")
    unsealed = [file for file in aside.iterdir() if file.is_file() and file.name not in checksums]
    files = checksums | {file.name: seal(file) for file in unsealed}
    _replace_json(aside / "manifest.json", {"step": step, "files": files})
    if path.exists():
        _remove(path)
    aside.rename(path)
    _sync(path.parent)


def seal(path: Path) -> str:
    """Force a file to disk and return its checksum."""
    _sync(path)
    return _checksum(path)


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        files = _read_json(checkpoint / "manifest.json")["files"]
        with ThreadPoolExecutor() as threads:
            found = list(threads.map(_checksum, [checkpoint / name for name in files]))
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name}: {error.strerror}"
    except (ValueError, KeyError, TypeError):
        return "manifest.json cannot be read"
    return next((f"{name} has changed" for name, crc in zip(files, found, strict=True) if files[name] != crc), None)


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a log, which may be missing or end in half a line."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [row for _, row in _whole_lines(file)]


def _whole_lines(file: Any) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Lines and their rows, up to the first that a kill has torn."""
    with suppress(ValueError):
        for line in file:
            if line.endswith(b"\n"):
                yield line, json.loads(line)


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in run.glob("checkpoints/*"))
    return sorted(int(match[1]) for match in names if match)


def read_config(run: Path) -> dict[str, Any]:
    try:
        config = _read_json(run / "config.json")
        version = config["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise SystemExit(f"error: {run / 'config.json'} is not the record of a run; choose another folder") from None
    if version > FORMAT_VERSION:
        raise SystemExit(f"error: {run} has format {version}, newer than this code's {FORMAT_VERSION}; upgrade")
    return config


def _provenance() -> dict[str, Any]:
    versions = {"python": sys.version.split()[0]}
    for package in ["plain-rlvr", *_PACKAGES]:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    commit, checkout = None, COMMANDS.parent
    if (checkout / ".git").exists() and shutil.which("git"):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(describe, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    return {"command": shlex.join(["python", *sys.orig_argv[1:]]), "commit": commit, "versions": versions}


def _as_json(value: Any) -> Any:
    """A value as it reads back from a JSON file, where a tuple has become a list and a path text."""
    return json.loads(json.dumps(value, default=str))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _replace_json(path: Path, value: Any) -> None:
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_text(json.dumps(value, indent=2) + "\n")
    _sync(temporary)
    temporary.replace(path)
    _sync(path.parent)


def _aside(path: Path, purpose: str) -> Path:
    return path.parent / f".{path.name}.{purpose}.aside"


def _remove(folder: Path) -> None:
    """Rename first, so that a half-removed folder never bears a real name."""
    shutil.rmtree(folder.rename(_aside(folder, "old")))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
