"""Read a file, a folder or a Hub data set as a stream of rows, with every value as it was written.

Text formats go through the standard library, because table readers guess a type per column: they turn `007` into 7
and `NA` into null, and refuse a column that mixes numbers and strings.
"""

import codecs
import csv
import functools
import gzip
import hashlib
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import word_problems

MAX_ROW_SIZE = 64_000_000
"""The largest row, in characters of a text file or bytes of an Arrow table."""

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each row with its place, such as `line 7`."""

_DATA_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:(?::([^:]+))?:([^:]+))?")
_DEFAULT_CONFIGS = {"openai/gsm8k": "main"}
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json"}
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Joined files have byte-order marks in the middle, and some Windows programs end a file with Ctrl-Z.
_BLANK = " \t\r\n\xa0\ufeff\x1a"
_BETWEEN_JSON_ROWS = re.compile(f"[{_BLANK},]*")
_HEADER_SEARCH_LINES = 100
_CHUNK_SIZE = 1 << 16
_BATCH_ROWS = 256


@dataclass
class Source:
    """What the user asked to read, and what the reader had to decide on the way."""

    name: str
    flag: str = "--data"
    header_names: Collection[str] = ()
    """Folded column names, by which a table's header is told from a title above it."""
    on_repeat: Callable[[str], None] | None = None
    """If set, a JSON line that copies an earlier one is not parsed again: this is called with its place instead."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_evaluation(self) -> bool:
        return self.flag == "--eval-data"

    def fail(self, cause: str, mend: str) -> NoReturn:
        """Stop with a message for the user and no traceback."""
        raise SystemExit(f"error: {self.flag} {self.name}: {cause}; {mend}")


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 2.50 or 1e3 stays that."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_JSON = json.JSONDecoder(parse_float=WrittenFloat, strict=False)


def parse_json(text: str) -> Any:
    """Parse JSON, keeping the spelling of its numbers."""
    return _JSON.decode(text)


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Make `Ground Truth`, `groundTruth` and `ground_truth` the same column name."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).lower()


def short_name(name: str) -> str:
    """Name a source for metric keys: `data/gsm8k_test.jsonl` and `openai/gsm8k:test` are both `gsm8k_test`."""
    return re.sub(r"[^\w.-]+", "_", _DATA_SUFFIX.sub("", Path(name).resolve().name))


def read(source: Source) -> Rows:
    """Yield the rows of a file, a folder, a Hub data set or the built-in word problems, in order."""
    path = Path(source.name).expanduser()
    folder, _, split = str(path).rpartition(":")
    hub_id = _HUB_ID.fullmatch(source.name)
    try:
        if source.name.partition(":")[0] == "word-problems":
            yield from _word_problems(source)
        elif path.is_file():
            yield from _file(source, path)
        elif source.name and path.is_dir():
            yield from _folder(source, path, None)
        elif folder and Path(folder).is_dir():
            yield from _folder(source, Path(folder), split)
        elif hub_id and not _DATA_SUFFIX.search(source.name):
            yield from _hub(source, *hub_id.groups())
        else:
            source.fail("no such file or folder", "check the path, or give a Hub id as org/name[:config][:split]")
    except (OSError, EOFError, zlib.error) as error:
        source.fail(f"cannot be read ({_first_line(error)})", "check its permissions, and that the copy is complete")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _refuse_large_row(source: Source, place: str) -> NoReturn:
    source.fail(f"{place} is over the limit of {MAX_ROW_SIZE / 1e6:g} MB for one row", "shorten or remove that row")


# Data sets with splits


def _choose_split(source: Source, splits: Collection[str], requested: str | None) -> str:
    """Return the requested split, else the usual one for training or evaluation, else the only one."""
    usual = ["test", "validation", "val", "valid", "dev"] if source.is_evaluation else ["train"]
    found = [split for split in ([requested] if requested else usual) if split in splits]
    if not found and (requested or len(splits) != 1):
        source.fail(
            f"has no split named {requested or usual[0]!r}",
            f"end the name with one of {', '.join(':' + split for split in splits)}",
        )
    chosen = found[0] if found else next(iter(splits))
    if not requested:
        source.notes.append(f"split: {chosen}")
    return chosen


def _word_problems(source: Source) -> Rows:
    split = _choose_split(source, ["train", "test"], source.name.partition(":")[2])
    for number, row in enumerate(word_problems.rows(split), 1):
        yield f"row {number}", row


def _hub(source: Source, repository: str, config: str | None, split: str | None) -> Rows:
    import datasets

    try:
        splits = datasets.load_dataset(repository, config or _DEFAULT_CONFIGS.get(repository))
    except Exception as error:  # The Hub's clients raise many unrelated types.
        if isinstance(error, ValueError) and "config" in str(error).lower():
            source.fail(" ".join(str(error).split())[:300], f"write {repository}:CONFIG:SPLIT")
        mend = "check the name, the network and, for a private data set, HF_TOKEN, or give a local file"
        if source.is_evaluation:
            mend += ", or train without evaluation: --eval-every 0"
        source.fail(f"is not a local path and could not be loaded from the Hub ({_first_line(error)})", mend)
    yield from _dataset(source, splits[_choose_split(source, list(splits), split)])


def _dataset(source: Source, dataset: Any) -> Rows:
    """Read a `datasets.Dataset`."""
    yield from _arrow(source, dataset.with_format("arrow").iter(_BATCH_ROWS))


def _arrow(source: Source, batches: Iterable[Any]) -> Rows:
    """Read Arrow tables or record batches, holding one at a time."""
    first = 1
    for batch in batches:
        if batch.nbytes > MAX_ROW_SIZE:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                    _refuse_large_row(source, f"row {first + index}")
        for number, row in enumerate(batch.to_pylist(), first):
            yield f"row {number}", row
        first += len(batch)


# Folders


def _folder(source: Source, folder: Path, split: str | None) -> Rows:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _saved_dataset(source, folder, split)
    if questions := sorted([*folder.glob("question.txt"), *folder.glob("*/question.txt")]):
        return ((f"folder {path.parent.name}", _apps_problem(source, path.parent)) for path in questions)
    return _data_files(source, folder, split)


def _saved_dataset(source: Source, folder: Path, split: str | None) -> Rows:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except (ValueError, KeyError, IndexError) as error:
        source.fail(f"is a damaged or empty save_to_disk folder ({_first_line(error)})", "save it again")
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(source, list(dataset), split)]
    elif split:
        source.fail("has no splits", f"remove :{split}")
    return _dataset(source, dataset)


def _apps_problem(source: Source, folder: Path) -> Row:
    """Read one problem in the layout of the original APPS archive."""
    row = {"id": folder.name, "input_output": ""}
    for path in [folder / "question.txt", folder / "input_output.json", folder / "starter_code.py"]:
        if path.exists():
            if path.stat().st_size > MAX_ROW_SIZE:
                _refuse_large_row(source, str(path))
            row[path.stem] = path.read_text(encoding=_encoding(source, path), errors="replace")
    return row


def _data_files(source: Source, folder: Path, split: str | None) -> Rows:
    """Read a folder's data files in name order: those of one split if their names show splits, else all."""
    by_split: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in relative.parts)
        if path.is_file() and _DATA_SUFFIX.search(path.name) and path.name not in _METADATA_FILES and not hidden:
            named = re.findall(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])", str(relative).lower())
            by_split.setdefault(named[-1] if named else "other", []).append(relative)
    if not by_split:
        source.fail("holds no data files", "give a JSONL, JSON, Parquet, CSV or TSV file, or a folder of them")
    files = by_split["other" if set(by_split) == {"other"} and not split else _choose_split(source, by_split, split)]
    source.notes.append(f"files: {files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else ""))
    for file in files:
        part = replace(source, name=str(folder / file), on_repeat=None)
        for place, row in _file(part, folder / file):
            yield f"{file} {place}", row


# Files


def _file(source: Source, path: Path) -> Rows:
    """Tell the format from the content, since extensions are often wrong."""
    with _open(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        yield from _parquet(source, path)
        return
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")):
        source.fail("is a spreadsheet or an archive", "save it as CSV, or unpack it (only gzip is read as it is)")
    encoding = _encoding(source, path)
    try:
        with io.TextIOWrapper(_open(path), encoding) as text:
            head = text.read(_CHUNK_SIZE).lstrip(_BLANK)
            text.seek(0)
            if head.startswith("version https://git-lfs"):
                source.fail("is a Git LFS pointer, not the data", "run `git lfs pull`")
            if ".parquet" in path.suffixes or head[:100].count("\0") > 2:
                source.fail("is not a valid JSONL, JSON, Parquet, CSV or TSV file", "download or export it again")
            if re.match(r"\[\s*[\[{\]]|\{ *\n", head):
                yield from _json_rows(source, _json_document(source, text))
            elif re.match(r'\{\s*"', head) or {".jsonl", ".ndjson", ".json"} & set(path.suffixes):
                yield from _json_rows(source, _json_lines(source, text))
            else:
                yield from _table(source, text)
    except UnicodeError as error:
        source.fail(f"is not valid {encoding} text ({error})", "save it as UTF-8")


def _open(path: Path) -> Any:
    """Open a file for reading bytes, gzipped or not."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if gzipped else path.open("rb")


def _parquet(source: Source, path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as file:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=_CHUNK_SIZE)
            yield from _arrow(source, parquet.iter_batches(_BATCH_ROWS, use_threads=False))
    except pyarrow.ArrowException as error:
        source.fail(f"is a damaged Parquet file ({_first_line(error)})", "download or export it again")


def _encoding(source: Source, path: Path) -> str:
    """Return the encoding that a byte-order mark or zero bytes show, else UTF-8 or Windows-1252."""
    with _open(path) as file:
        start = file.read(64)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if start[1::2].count(0) > len(start) / 4:
        return "utf-16-le"
    if start[::2].count(0) > len(start) / 4:
        return "utf-16-be"
    return "cp1252" if _is_windows_1252(source, path) else "utf-8-sig"


def _is_windows_1252(source: Source, path: Path) -> bool:
    """Tell Windows-1252 from UTF-8, and refuse a file that is neither or both."""
    utf8_line = other_line = 0
    # Latin-1 maps bytes to characters one to one, so it splits lines without deciding anything.
    with io.TextIOWrapper(_open(path), "latin-1") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE), ""), 1):
            if len(line) == MAX_ROW_SIZE:
                break
            if line.isascii():
                continue
            try:
                line.encode("latin-1").decode("utf-8")
                utf8_line = utf8_line or number
            except UnicodeDecodeError:
                other_line = other_line or number
                # Western text has no long runs of accented letters. Cyrillic and Chinese encodings do.
                if re.search("[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{5}", line):
                    source.fail(f"line {number} is neither UTF-8 nor Windows-1252", "save the file as UTF-8")
    if utf8_line and other_line:
        source.fail(f"line {other_line} is not UTF-8, but line {utf8_line} is", "save the whole file as UTF-8")
    if other_line:
        source.notes.append(f"read as Windows-1252, since line {other_line} is not UTF-8")
    return bool(other_line)


def _lines(source: Source, text: io.TextIOWrapper) -> Iterator[str]:
    """Yield lines from the start, without ever holding more than the row limit."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            _refuse_large_row(source, f"line {number}")
        yield line


# JSON


def _json_lines(source: Source, text: io.TextIOWrapper) -> Iterator[tuple[str, Any]]:
    seen: set[bytes] = set()
    for number, line in enumerate(_lines(source, text), 1):
        line = line.strip(_BLANK + ",")
        if not line:
            continue
        if source.on_repeat:
            digest = hashlib.sha256(line.encode()).digest()[:15]
            if digest in seen:
                source.on_repeat(f"line {number}")
                continue
            seen.add(digest)
        try:
            value = parse_json(line)
        except (ValueError, RecursionError) as error:
            _refuse_json(source, number, error)
        yield f"line {number}", value


def _json_document(source: Source, text: io.TextIOWrapper) -> Iterator[tuple[str, Any]]:
    """Read an array of rows, or indented objects one after another, holding only a chunk at a time."""
    buffer, position, line, count = "", 0, 1, 0
    in_array = False
    while True:
        start = _BETWEEN_JSON_ROWS.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        position = start
        if buffer.startswith("]" if in_array else "[", position):
            in_array = not in_array
            position += 1
            continue
        try:
            value, end = _JSON.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            pending = buffer[position:]
            # Doubling keeps the cost of parsing a long row again and again linear.
            more = text.read(min(max(_CHUNK_SIZE, len(pending)), MAX_ROW_SIZE - len(pending)))
            if more and _may_be_cut_short(error):
                buffer, position = pending + more, 0
                continue
            if len(pending) >= MAX_ROW_SIZE:
                _refuse_large_row(source, f"line {line}")
            if pending:
                _refuse_json(source, line + buffer.count("\n", position, getattr(error, "pos", position)), error)
            if in_array:
                source.fail(f"ends at line {line} without a closing ]", "check that the copy is complete")
            return
        count += 1
        yield f"row {count} (line {line})", value
        line += buffer.count("\n", position, end)
        position = end


def _may_be_cut_short(error: Exception) -> bool:
    """Say whether more text could mend a JSON error."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < len("\\ud83d\\ude00")


def _refuse_json(source: Source, line: int, error: Exception) -> NoReturn:
    source.fail(f"line {line} is not valid JSON ({getattr(error, 'msg', _first_line(error))})", "mend or remove it")


def _json_rows(source: Source, values: Iterable[tuple[str, Any]]) -> Rows:
    """Check that each JSON value is a row. The first may instead wrap the whole table."""
    for index, (place, value) in enumerate(values):
        if not isinstance(value, dict):
            source.fail(f"{place} is not a JSON object", 'write each row as {"question": ..., "answer": ...}')
        if index == 0 and (rows := _unwrap(value, source.header_names)):
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield place, value


def _unwrap(value: Row, header_names: Collection[str]) -> list[Row] | None:
    """Return the rows of `{"data": [rows]}`, `{id: row}` or pandas' `{column: {index: cell}}`, else None."""
    known = [cells for key, cells in value.items() if fold(key) in header_names]
    if not known:
        for rows in [*value.values(), list(value.values())]:
            is_table = isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)
            if is_table and any(fold(key) in header_names for key in rows[0]):
                return rows
    elif len(known) > 1 and all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in value.values()):
        return [{key: cells.get(index) for key, cells in value.items()} for index in known[0]]
    return None


# CSV and TSV


def _table(source: Source, text: io.TextIOWrapper) -> Rows:
    csv.field_size_limit(MAX_ROW_SIZE)
    delimiter, header_line = _find_header(source, list(itertools.islice(_lines(source, text), _HEADER_SEARCH_LINES)))
    if header_line > 1:
        source.notes.append(f"header: line {header_line}; the lines above it were skipped")

    def reader(quoting: Any) -> Any:
        lines = itertools.islice(_lines(source, text), header_line - 1, None)
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)

    literal_quotes = delimiter == "\t" and _has_bare_quotes(reader(csv.QUOTE_MINIMAL))
    if literal_quotes:
        source.notes.append("quotation marks were read as text, since they do not enclose whole cells")
    records = reader(csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL)
    line = header_line
    try:
        header = [name.strip(_BLANK) for name in next(records, [])]
        for name in header:
            if header.count(name) > 1 and fold(name) in source.header_names:
                source.fail(f"line {line} names the column {name!r} twice", "rename one of them")
        while header and not header[-1]:
            header.pop()
        line = header_line + records.line_num
        for cells in records:
            if any(cell.strip(_BLANK) for cell in cells[len(header) :]):
                source.fail(
                    f"line {line} has {len(cells)} cells, but the header has {len(header)}",
                    f"put double quotes around cells that hold {_DELIMITERS[delimiter]}",
                )
            stripped = [cell.strip(_BLANK) for cell in cells[: len(header)]]
            if any(stripped) and stripped != header:
                yield f"line {line}", dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            line = header_line + records.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            _refuse_large_row(source, f"line {line}")
        source.fail(f"line {line} has a stray or unclosed quote", 'close it, and write a quote inside a cell as ""')


def _find_header(source: Source, lines: list[str]) -> tuple[str, int]:
    """Return the delimiter and number of the first line that names two known columns, else of the likeliest line."""
    best, best_rank = (",", 1), (0, False)
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            names = [fold(name).strip('"') for name in line[:_CHUNK_SIZE].split(delimiter)]
            known = sum(name in source.header_names for name in names)
            rank = (min(known, 2), sum(map(bool, names)) > 1)
            if rank > best_rank:
                best, best_rank = (delimiter, number), rank
    return best


def _has_bare_quotes(records: Iterable[list[str]]) -> bool:
    """Spreadsheets quote TSV cells as in CSV, while scripts that join cells with tabs leave quotes as they are."""
    try:
        for _ in records:
            pass
    except csv.Error as error:
        return "expected after" in str(error)
    return False
