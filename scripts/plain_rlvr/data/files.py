"""Read one file as a stream of rows, with every value as it was written.

Text formats go through the standard library, because table readers guess a type per column: they turn `007` into 7
and `NA` into null, and refuse a column that mixes numbers and strings.
"""

import csv
import functools
import gzip
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from plain_rlvr.console import printable, warn

MAX_ROW_SIZE = 64_000_000
"""The largest row, in characters of a text file or bytes of an Arrow table."""

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each row with its place, such as `line 7`."""

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
# Joined files have byte-order marks in the middle, and some Windows programs end a file with Ctrl-Z.
_BLANK = " \t\r\n\xa0\ufeff\x1a"
_BETWEEN_JSON_VALUES = re.compile(f"[{_BLANK},]*")
_ENCODING_SAMPLE_BYTES = 20_000_000
_HEADER_SEARCH_LINES = 100
_CHUNK_SIZE = 1 << 16
BATCH_ROWS = 256


@dataclass
class Source:
    """A data source as the user named it. `notes` collects the reader's decisions for the report."""

    name: str
    flag: str = "--data"
    header_names: Collection[str] = ()
    """Known column names, normalised by `fold`. They distinguish a table's header from a title above it."""
    on_repeat: Callable[[str], None] | None = None
    """If set, a JSON line that copies an earlier one is not parsed again: this is called with its place instead."""
    encoding: str | None = None
    """That of the files that are not Unicode."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_evaluation(self) -> bool:
        return self.flag == "--eval-data"

    def fail(self, cause: str, advice: str) -> NoReturn:
        """Stop with a message for the user and no traceback."""
        raise SystemExit(printable(f"error: {self.flag} {self.name}: {cause}; {advice}"))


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


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def refuse_large_row(source: Source, place: str) -> NoReturn:
    source.fail(f"{place} is over the limit of {MAX_ROW_SIZE / 1e6:g} MB for one row", "shorten or remove that row")


def read(source: Source, path: Path) -> Rows:
    """Yield a file's rows. The format is detected from the content, since extensions are often wrong."""
    with _open(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        yield from _parquet(source, path)
        return
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")):
        source.fail("is a spreadsheet or an archive", "save it as CSV, or unpack it (only gzip is read as it is)")
    encoding = encoding_of(source, path)
    try:
        with io.TextIOWrapper(_open(path), encoding) as text:
            head = text.read(_CHUNK_SIZE).lstrip(_BLANK)
            text.seek(0)
            if head.startswith("version https://git-lfs"):
                source.fail("is a Git LFS pointer, not the data", "run `git lfs pull`")
            if ".parquet" in path.suffixes or head[:100].count("\0") > 2:
                source.fail(
                    "is not a valid JSONL, JSON, Parquet, CSV or TSV file, or is UTF-16 without a byte-order mark",
                    "download it again, or save it as UTF-8",
                )
            if re.match(r"\[\s*[\[{\]]|\{ *\n", head):
                yield from _json_rows(source, _json_document(source, text))
            elif re.match(r'\{\s*"', head) or {".jsonl", ".ndjson", ".json"} & set(path.suffixes):
                yield from _json_rows(source, _json_lines(source, text))
            else:
                yield from _table(source, text)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 30]
        advice = "check --encoding, or save the whole file as UTF-8"
        source.fail(f"begins as {encoding}, but is not valid {encoding} near {near!r}", advice)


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
            yield from read_arrow(source, parquet.iter_batches(BATCH_ROWS, use_threads=False))
    except pyarrow.ArrowException as error:
        source.fail(f"is a damaged Parquet file ({first_line(error)})", "download or export it again")


def read_arrow(source: Source, batches: Iterable[Any]) -> Rows:
    """Read Arrow tables or record batches, holding one at a time."""
    first = 1
    for batch in batches:
        if batch.nbytes > MAX_ROW_SIZE:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                    refuse_large_row(source, f"row {first + index}")
        for number, row in enumerate(batch.to_pylist(), first):
            yield f"row {number}", row
        first += len(batch)


def encoding_of(source: Source, path: Path) -> str:
    """Unicode if the file's first lines are, else --encoding, else a guess with a warning."""
    from bs4 import UnicodeDammit  # imported here, so that reward workers do not load it

    with _open(path) as file:
        sample = file.read(_ENCODING_SAMPLE_BYTES) + file.readline()
    sample += bytes(-len(sample) % 4)  # complete the last character: a UTF-16 or UTF-32 newline has 2 or 4 bytes
    encoding = UnicodeDammit(sample or b" ", user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"
    if source.encoding and not encoding.startswith("utf"):
        encoding = source.encoding
    elif not encoding.startswith("utf"):
        line = next((line for line in io.BytesIO(sample) if not line.isascii()), b"").decode(encoding, "replace")
        shown = line[max(0, len(re.split("[^\0-~]", line)[0]) - 40) :][:120].strip("\0\r\n")
        warn(f"{path} is not Unicode, and reads in {encoding} as {shown!r}; if that is wrong, give its --encoding")
    if encoding != "utf-8":
        source.notes.append(f"encoding: {encoding}")
    return encoding


def _lines(source: Source, text: io.TextIOWrapper) -> Iterator[str]:
    """Yield lines from the start, without ever holding more than the row limit."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            refuse_large_row(source, f"line {number}")
        yield line


# JSON


def _json_lines(source: Source, text: io.TextIOWrapper) -> Iterator[tuple[str, Any]]:
    seen: set[bytes] = set()
    for number, line in enumerate(text, 1):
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
        if len(line) > MAX_ROW_SIZE and not (isinstance(value, dict) and _unwrap(source, value)):
            refuse_large_row(source, f"line {number}")
        yield f"line {number}", value


def _json_document(source: Source, text: io.TextIOWrapper) -> Iterator[tuple[str, Any]]:
    """Read an array of rows, or indented objects one after another. Unlike JSONL, the whole file is held at once."""
    document, values, end = text.read(), [], 0
    while (start := _BETWEEN_JSON_VALUES.match(document, end).end()) < len(document):  # type: ignore[union-attr]
        try:
            value, end = _JSON.raw_decode(document, start)
        except (ValueError, RecursionError) as error:
            _refuse_json(source, getattr(error, "lineno", 1), error)
        values += value if isinstance(value, list) else [value]
    return ((f"row {number}", value) for number, value in enumerate(values, 1))


def _refuse_json(source: Source, line: int, error: Exception) -> NoReturn:
    source.fail(
        f"line {line} is not valid JSON ({getattr(error, 'msg', first_line(error))})",
        "fix or remove it, or check that the copy is complete",
    )


def _json_rows(source: Source, values: Iterable[tuple[str, Any]]) -> Rows:
    """Yield each JSON object as a row. Objects that hold many rows are unwrapped, until the first that does not."""
    may_wrap = True
    for place, value in values:
        if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
            value = {"messages": value}  # Open-Reasoner-Zero's rows
        if not isinstance(value, dict):
            source.fail(f"{place} is not a JSON object", 'write each row as {"question": ..., "answer": ...}')
        if may_wrap and (rows := _unwrap(source, value)):
            yield from ((f"{place}, item {number}", row) for number, row in enumerate(rows, 1))
        else:
            may_wrap = False
            yield place, value


def _unwrap(source: Source, value: Row) -> list[Row] | None:
    """Return the rows of `{"data": [rows]}`, `{id: row}` or pandas' `{column: {index: cell}}`, else None."""

    def is_table(rows: Any) -> bool:
        is_rows = isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)
        return bool(is_rows) and any(fold(key) in source.header_names for key in rows[0])

    known = [cells for key, cells in value.items() if fold(key) in source.header_names and not is_table(cells)]
    if not known:
        tables = [key for key, rows in value.items() if is_table(rows)]
        if len(tables) > 1:
            source.notes.append(f"rows from {tables[0]}; skipped: {', '.join(tables[1:])}")
        if tables:
            return value[tables[0]]
        return list(value.values()) if is_table(list(value.values())) else None
    if len(known) > 1 and all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in value.values()):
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
            refuse_large_row(source, f"line {line}")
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
