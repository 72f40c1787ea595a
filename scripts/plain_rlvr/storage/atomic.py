"""Atomic writes: whenever the process is killed, a file or folder is either complete or absent.

A folder is written under a temporary name and then renamed. Its manifest.json holds a checksum of each file.
"""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plain_rlvr.console import require, user_error

FindDamage = Callable[[Path], str | None]


@contextmanager
def explaining_write_errors(path: Path, require_lock: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message. After any failure, delete the partly written `path`.

    `require_lock` ends the program if `path` is no longer this process's to write or to delete.
    """
    require_lock()
    try:
        yield
    except BaseException as error:
        require_lock()
        shutil.rmtree(_temporary(path.resolve(), "new"), ignore_errors=True)
        if not isinstance(error, OSError):
            raise
        raise user_error(
            f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are intact; "
            "free some space or fix the permissions and run the same command again, or choose another --out"
        ) from None


def begin(path: Path) -> Path:
    """Make the temporary folder that `commit` will rename to `path`."""
    temporary = _temporary(path, "new")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    return temporary


def commit(path: Path, step: int, checksums: dict[str, str]) -> None:
    """Write the manifest and rename the folder from `begin`. `checksums` covers the files that are synced."""
    temporary = _temporary(path, "new")
    unsynced = [file for file in temporary.iterdir() if file.is_file() and file.name not in checksums]
    files = checksums | {file.name: sync_and_checksum(file) for file in unsynced}
    replace_json(temporary / "manifest.json", {"step": step, "files": files})
    if path.exists():
        path.rename(_temporary(path, "old"))
    temporary.rename(path)
    _sync(path.parent)
    shutil.rmtree(_temporary(path, "old"), ignore_errors=True)


def link_folder(source: Path, path: Path) -> None:
    """Make `path` a folder of hard links to the files of `source`, or of copies where the file system allows none."""

    def link(file: str, copy: str) -> None:
        try:
            os.link(file, copy)
        except OSError:
            _sync(Path(shutil.copy(file, copy)))

    temporary, manifest = begin(path), read_json(source / "manifest.json")
    shutil.copytree(source, temporary, copy_function=link, dirs_exist_ok=True)
    require(manifest == read_json(source / "manifest.json"), f"{source} was replaced while it was read; start again")
    temporary.rename(path)


def sync_and_checksum(path: Path) -> str:
    _sync(path)
    return _checksum(path)


def check_files(files: Sequence[tuple[str, str]]) -> list[str | None]:
    """For each path and checksum, what is wrong with the file, if anything."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda file: _check_file(*file), files))


def _check_file(path: str, checksum: str) -> str | None:
    try:
        return None if _checksum(Path(path)) == checksum else f"{Path(path).name} has changed"
    except (OSError, ValueError) as error:
        return f"{Path(path).name}: {getattr(error, 'strerror', error)}"


def find_damage(folder: Path, check: Callable[[Sequence[Any]], list[str | None]] = check_files) -> str | None:
    """What is wrong with a folder that `commit` made, if anything."""
    try:
        files = [(str(folder / name), crc) for name, crc in read_json(folder / "manifest.json")["files"].items()]
    except OSError as error:
        return f"manifest.json: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError):
        return "manifest.json cannot be read"
    # Read again here, since `check` may have run on a node that does not see the folder.
    confirmed = (_check_file(*file) for file, damage in zip(files, check(files), strict=True) if damage)
    return next(filter(None, confirmed), None)


def step_of(folder: Path) -> int | None:
    """The step in a folder's manifest, if it has one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return read_json(folder / "manifest.json")["step"]
    return None


def rename_as_damaged(folder: Path) -> None:
    folder.rename(folder.with_name(f"damaged_{folder.name}_{uuid.uuid4().hex[:6]}"))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def replace_json(path: Path, value: Any) -> None:
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_text(json.dumps(value, indent=2) + "\n")
    _sync(temporary)
    temporary.replace(path)
    _sync(path.parent)


def _temporary(path: Path, purpose: str) -> Path:
    return path.parent / f".{path.name}.{purpose}.aside"


def remove(folder: Path) -> None:
    """Rename first, so that a half-deleted folder is never taken for a checkpoint."""
    shutil.rmtree(folder.rename(_temporary(folder, "old")))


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
