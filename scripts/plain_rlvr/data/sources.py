"""Read a source by name: a file, a folder, a function, a Hub data set or the built-in problems. Splits never mix."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from plain_rlvr.data import files, functions, word_problems
from plain_rlvr.data.files import SPLIT_WORD, Row, Rows, Source, choose_split, first_line

_DATA_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?(?=:[^/]*$|$)", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:(?::([^:]+))?:([^:]+))?")
_SPLIT = re.compile(rf"(?<![a-z])({SPLIT_WORD.pattern})(?:ing|uation)?(?:set|data)?(?![a-z])")
_DEFAULT_CONFIGS = {"openai/gsm8k": "main"}
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json"}


def short_names(sources: Sequence[str]) -> dict[str, str]:
    """Name sources for metric keys: `data/gsm8k_test.jsonl` and `openai/gsm8k:test` are both `gsm8k_test`.

    Sources that would share a name also get their parent folders, or else their suffixes, until the names differ.
    """

    def spellings(source: str) -> list[str]:
        parts = Path(source.replace(".py:", ":")).resolve().parts[1:] or ("",)
        tails = [_DATA_SUFFIX.sub("", "_".join(parts[-depth:])) for depth in range(1, len(parts) + 1)]
        return [re.sub(r"[^\w.-]+", "_", text) for text in [*tails, parts[-1], "_".join(parts)]]

    options = {source: spellings(source) for source in sources}
    uses = Counter(name for names in options.values() for name in set(names))
    chosen = {}
    for source, names in options.items():
        unique = [name for name in names if uses[name] == 1]
        chosen[source] = (unique or names)[0]
    return chosen


def is_on_hub(name: str) -> bool:
    looks_like_id = _HUB_ID.fullmatch(name) is not None and not _DATA_SUFFIX.search(name)
    return looks_like_id and not Path(name.partition(":")[0]).exists()


def is_function(name: str) -> bool:
    match = functions.NAME.fullmatch(name)
    return match is not None and not Path(match[1]).expanduser().is_dir()


def read(source: Source) -> Rows:
    """Yield the rows of a file, a folder, a function, a Hub data set or the built-in word problems, in order."""
    path = Path(source.name).expanduser()
    location, _, split = str(path).rpartition(":")
    try:
        if source.name.partition(":")[0] == "word-problems":
            split = choose_split(source, ["train", "test"], source.name.partition(":")[2])
            yield from files.numbered(word_problems.rows(split))
        elif is_function(source.name):
            lines = (functions.shared.get(source.name) or functions.json_lines(source)).splitlines()
            yield from files.numbered(map(files.parse_json, lines))
        elif path.is_file() or (source.name and path.is_dir()):
            yield from _local(source, path, None)
        elif location and Path(location).exists():
            yield from _local(source, Path(location), split)
        elif (hub_id := _HUB_ID.fullmatch(source.name)) and not _DATA_SUFFIX.search(source.name):
            yield from _hub(source, *hub_id.groups())
        else:
            source.fail("no such file or folder", "check the path, or give a Hub id as org/name[:config][:split]")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        source.fail(f"cannot be read ({first_line(error)})", "check its permissions, and that the copy is complete")


def _hub(source: Source, repository: str, config: str | None, split: str | None) -> Rows:
    import datasets

    try:
        splits = datasets.load_dataset(repository, config or _DEFAULT_CONFIGS.get(repository))
    except Exception as error:  # The Hub's clients raise many unrelated types.
        if isinstance(error, ValueError) and "config" in str(error).lower():
            source.fail(" ".join(str(error).split())[:300], f"write {repository}:CONFIG:SPLIT")
        advice = "check the name, the network and, for a private data set, HF_TOKEN, or give a local file"
        if source.flag == "--eval-data":
            advice += ", or train without evaluation: --eval-every 0"
        source.fail(f"is not a local path and could not be loaded from the Hub ({first_line(error)})", advice)
    return _dataset(source, splits, split)


def _dataset(source: Source, dataset: Any, split: str | None) -> Rows:
    """Read a `datasets.Dataset`, or one split of a `DatasetDict`."""
    if isinstance(dataset, dict):
        dataset = dataset[choose_split(source, list(dataset), split)]
    return files.read_arrow(source, dataset.with_format("arrow").iter(files.BATCH_ROWS))


def _local(source: Source, path: Path, split: str | None) -> Rows:
    read_rows = _folder if path.is_dir() else files.read
    for row in read_rows(source, path, split):
        if split and not source.split:
            source.fail("has no splits", f"remove :{split}")
        yield row


def _folder(source: Source, folder: Path, split: str | None) -> Rows:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        import datasets

        try:
            dataset = datasets.load_from_disk(str(folder))
        except (ValueError, KeyError, IndexError) as error:
            source.fail(f"is a damaged or empty save_to_disk folder ({first_line(error)})", "save it again")
        return _dataset(source, dataset, split)
    if questions := sorted([*folder.glob("question.txt"), *folder.glob("*/question.txt")]):
        return ((f"folder {path.parent.name}", _apps_problem(source, path.parent)) for path in questions)
    return _data_files(source, folder, split)


def _apps_problem(source: Source, folder: Path) -> Row:
    """Read one problem in the layout of the original APPS archive."""
    row = {"id": folder.name, "input_output": ""}
    for path in [folder / "question.txt", folder / "input_output.json", folder / "starter_code.py"]:
        if path.exists():
            if path.stat().st_size > files.MAX_ROW_SIZE:
                files.refuse_large_row(source, str(path))
            row[path.stem] = path.read_text(files.encoding_of(replace(source, name=str(path)), path))
    return row


def _data_files(source: Source, folder: Path, split: str | None) -> Rows:
    """Read a folder's data files in name order: those of one split if their names show splits, else all."""
    visible = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    visible = [path for path in visible if not any(part.startswith(".") for part in path.parts)]
    data = [path for path in visible if _DATA_SUFFIX.search(path.name) and path.name not in _METADATA_FILES]
    by_split: dict[str, list[Path]] = {}
    joined = _joined_splits(data)
    for path in data:
        words = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(path)).lower()  # `mathTest` is two words
        named = _SPLIT.findall(words)
        by_split.setdefault(named[-1] if named else joined.get(path, "other"), []).append(path)
    if not by_split:
        source.fail("holds no data files", "give a JSONL, JSON, Parquet, CSV or TSV file, or a folder of them")
    has_splits = set(by_split) != {"other"}
    chosen = by_split[choose_split(source, by_split, split) if has_splits else "other"]
    for label, paths in {"files": chosen, "skipped": sorted(set(visible) - set(chosen))}.items():
        if paths:
            more = f" and {len(paths) - 10} more" if len(paths) > 10 else ""
            source.notes.append(f"{label}: {', '.join(map(str, paths[:10]))}{more}")
    for file in chosen:
        part = replace(source, name=str(folder / file), split=None if has_splits else source.split)
        for place, row in _local(part, folder / file, None if has_splits else split):
            source.split = source.split or part.split
            yield f"{file} {place}", row


def _joined_splits(paths: list[Path]) -> dict[Path, str]:
    """Find splits inside words: `gsm8ktest.jsonl` is the test split if the folder also has `gsm8ktrain.jsonl`."""
    found, splits_after = [], defaultdict(set)
    for path in paths:
        for match in SPLIT_WORD.finditer(str(path).lower()):
            prefix = match.string[: match.start()]
            found.append((path, prefix, match[0]))
            splits_after[prefix].add(match[0])
    return {path: split for path, prefix, split in found if len(splits_after[prefix]) > 1}
