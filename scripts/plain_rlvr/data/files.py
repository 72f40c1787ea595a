"""Read one file as a stream of rows, with every value as it was written.

Text formats go through the standard library, because table readers guess a type per column: they turn `007` into 7
and `NA` into null, and refuse a column that mixes numbers and strings.
"""

import codecs
import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from plain_rlvr.console import user_error

MAX_ROW_SIZE = 64_000_000  # in characters of a text file, or bytes of an Arrow table
MAX_DEPTH = 200  # of JSON: copying a deeper value could exceed Python's recursion limit
SPLIT_WORD = re.compile("train|test|validation|valid|val|dev|eval")

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each row with its place, such as `line 7`

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
# Joined files have byte-order marks in the middle, and some Windows programs end a file with Ctrl-Z.
_BLANK = " \t\r\n\xa0\ufeff\x1a"
_BETWEEN_JSON_VALUES = re.compile(f"[{_BLANK},]*")
_JSON_KEY = re.compile(r'[{,]\s*("(?:[^"\\]|\\u[0-9a-fA-F]{4}){1,100}")\s*:')
_JSON_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_BYTE_ORDER_MARKS = {  # UTF-32 comes first, since one of its marks begins with one of UTF-16
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_HEADER_SEARCH_LINES = 100
_HEADER_SEARCH_WIDTH = 1_000_000
_CHUNK_SIZE = 1 << 16
BATCH_ROWS = 256


@dataclass
class Source:
    """A data source as the user named it. `notes` collects the reader's decisions for the report."""

    name: str
    flag: str = "--data"  # what errors call it
    is_evaluation: bool = False  # it prefers a test split, and keeps rows without an answer
    template_is_optional: bool = False  # it ignores a --prompt-template whose columns it lacks
    header_names: Collection[str] = ()  # known column names, folded, which tell a header from a title
    encoding: str | None = None  # of its files that are not Unicode
    notes: list[str] = field(default_factory=list)
    split: str | None = None  # known from the first row on; None if the source has no splits

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise user_error(f"--encoding {self.encoding!r} is unknown; give a name such as gbk or cp1251") from None

    def fail(self, cause: str, advice: str) -> NoReturn:
        raise user_error(f"{self.flag} {self.name}: {cause}; {advice}")


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 2.50 or 1e3 stays that."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=WrittenFloat, strict=False)


def parse_json(text: str) -> Any:
    check_depth(text)
    return JSON.decode(text)


def check_depth(text: str) -> None:
    """Raise a JSONDecodeError, which knows the line, where JSON text is nested too deeply."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    depth = 0
    for token in _JSON_STRING_OR_BRACKET.finditer(text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if depth > MAX_DEPTH:
            raise json.JSONDecodeError(f"a value is nested more than {MAX_DEPTH} levels deep", text, token.start())


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Make `Ground Truth`, `groundTruth` and `ground_truth` the same column name."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).lower()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def numbered(rows: Iterable[Row], first: int = 1) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, first))


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def refuse_large_row(source: Source, place: str) -> NoReturn:
    advice = "shorten or remove that row; if it is JSON of many rows, name their columns with --prompt-key"
    source.fail(f"{place} is over the limit of {MAX_ROW_SIZE / 1e6:g} MB for one row", advice)


def _split_name(name: str) -> str:
    """Make `Training` and `train` the same split."""
    return name.lower().removesuffix("ing").removesuffix("uation")


def choose_split(source: Source, splits: Collection[str], requested: str | None) -> str:
    """Return the requested split, else the usual one for training or evaluation, else the only one."""
    wanted = ["test", "validation", "val", "valid", "dev", "eval"] if source.is_evaluation else ["train"]
    if requested:
        wanted = [requested, _split_name(requested)]
    spellings = {_split_name(split): split for split in splits} | {split: split for split in splits}
    found = [name for name in wanted if name in spellings]
    if not found and (requested or len(splits) != 1):
        offered = ", ".join(f":{split}" for split in splits)
        source.fail(f"has no split named {wanted[0]!r}", f"end the name with one of {offered}")
    source.split = spellings[found[0]] if found else next(iter(splits))
    if not requested:
        source.notes.append(f"split: {source.split}")
    return source.split


def read(source: Source, path: Path, split: str | None = None) -> Rows:
    """Yield a file's rows. The format is detected from the content, since a suffix may be wrong or missing."""
    with _open(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        yield from _parquet(source, path)
        return
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9"):
        source.fail("is a spreadsheet or an archive", "save it as CSV, or unpack it (only gzip is read as it is)")
    encoding = encoding_of(source, path)
    if not encoding.startswith("utf-8"):
        source.notes.append(f"encoding: {encoding}")
    with io.TextIOWrapper(_open(path), encoding) as text:
        head = text.read(_CHUNK_SIZE).lstrip(_BLANK)
        text.seek(0)
        if head.startswith("version https://git-lfs"):
            source.fail("is a Git LFS pointer, not the data", "run `git lfs pull`")
        if ".parquet" in path.suffixes or head[:100].count("\0") > 2:
            cause = "is not a valid JSONL, JSON, Parquet, CSV or TSV file, or is UTF-16 without a byte-order mark"
            source.fail(cause, "download it again, save it as UTF-8, or give its --encoding")
        if re.match(r"\[\s*[\[{\]]|\{ *\n", head):
            yield from _json_rows(source, _json_document(source, text), split)
        elif re.match(r'\{\s*"', head) or {".jsonl", ".ndjson", ".json"} & set(path.suffixes):
            yield from _json_rows(source, _json_lines(source, text, split), split)
        else:
            yield from _table(source, text)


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
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                if group.total_byte_size > MAX_ROW_SIZE * max(group.num_rows, 1):  # known before it is decompressed
                    refuse_large_row(source, f"a row of row group {index}")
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
        yield from numbered(batch.to_pylist(), first)
        first += len(batch)


def encoding_of(source: Source, path: Path) -> str:
    """Return the encoding of a byte-order mark, else UTF-8 if the whole file is valid in it, else --encoding."""
    with _open(path) as file:
        start = file.read(100)
    encodings = [name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)][:1]
    if not encodings and source.encoding:  # UTF-16 without a mark can be valid UTF-8 too, but is full of NULs
        encodings = [source.encoding] if start.count(0) > 2 else ["utf-8", source.encoding]
    for encoding in encodings or ["utf-8"]:
        line = 1
        with _open(path) as file, contextlib.suppress(UnicodeError):
            for text in codecs.iterdecode(iter(lambda: file.readline(_CHUNK_SIZE), b""), encoding):
                line += text.count("\n")
            return encoding
    advice = "save the file as UTF-8, or name a data file's encoding, as in --encoding cp1252"
    source.fail(f"line {line} is not valid {encoding}", advice)


def _lines(source: Source, text: io.TextIOWrapper) -> Iterator[str]:
    """Yield lines from the start, without ever holding more than the row limit."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            refuse_large_row(source, f"line {number}")
        yield line


# JSON


def _json_texts(source: Source, text: io.TextIOWrapper, *, by_line: bool) -> Iterator[str]:
    """Yield each line, or the whole file. Either may exceed the row limit only by holding many rows.

    Each row has a known column or, in pandas' layout, an index. So text without such a key lies inside one row.
    """
    read_piece = text.readline if by_line else text.read
    pieces = []
    line, row_size = 1, 0
    while piece := read_piece(_CHUNK_SIZE):
        pieces.append(piece)
        if by_line and piece.endswith("\n"):
            yield "".join(pieces)
            pieces, row_size = [], 0
        else:
            keys = (fold(JSON.decode(match[1])) for match in _JSON_KEY.finditer(piece))
            has_key = any(key in source.header_names or key.isdecimal() for key in keys)
            row_size = 0 if has_key else row_size + len(piece)
        if row_size > MAX_ROW_SIZE:
            refuse_large_row(source, f"line {line}")
        line += piece.count("\n")
    yield "".join(pieces)


def _json_lines(source: Source, text: io.TextIOWrapper, split: str | None) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_json_texts(source, text, by_line=True), 1):
        line = line.strip(_BLANK + ",")
        if not line:
            continue
        try:
            value = parse_json(line)
        except ValueError as error:
            _refuse_json(source, number, error)
        if len(line) > MAX_ROW_SIZE and not (isinstance(value, dict) and _unwrap(source, value, split)):
            refuse_large_row(source, f"line {number}")
        yield f"line {number}", value


def _json_document(source: Source, text: io.TextIOWrapper) -> Iterator[tuple[str, Any]]:
    """Read an array of rows, or indented objects one after another. Unlike JSONL, the whole file is held at once."""
    document = next(_json_texts(source, text, by_line=False))
    values, end = [], 0
    try:
        check_depth(document)
        while (start := _BETWEEN_JSON_VALUES.match(document, end).end()) < len(document):  # type: ignore[union-attr]
            value, end = JSON.raw_decode(document, start)
            values += value if isinstance(value, list) else [value]
    except ValueError as error:
        _refuse_json(source, getattr(error, "lineno", 1), error)
    return numbered(values)


def _refuse_json(source: Source, line: int, error: Exception) -> NoReturn:
    cause = getattr(error, "msg", first_line(error))
    source.fail(f"line {line} is not valid JSON ({cause})", "fix or remove it, or check that the copy is complete")


def _json_rows(source: Source, values: Iterable[tuple[str, Any]], split: str | None, may_wrap: bool = True) -> Rows:
    """Yield each JSON object as a row. Objects that hold many rows are unwrapped, until the first that does not."""
    for place, value in values:
        if is_list_of_dicts(value):
            value = {"messages": value}  # Open-Reasoner-Zero's rows
        if not isinstance(value, dict):
            source.fail(f"{place} is not a JSON object", 'write each row as {"question": ..., "answer": ...}')
        if may_wrap and (rows := _unwrap(source, value, split)) is not None:
            items = ((f"{place}, item {number}", row) for number, row in enumerate(rows, 1))
            yield from _json_rows(source, items, split, may_wrap=False)
        else:
            may_wrap = False
            yield place, value


def _unwrap(source: Source, value: Row, split: str | None) -> list[Row] | None:
    """Return the rows of `{"data": [rows]}`, `{split: rows}`, `{id: row}` or pandas' `{column: {index: cell}}`."""

    def is_table(rows: Any) -> bool:
        return is_list_of_dicts(rows) and any(fold(key) in source.header_names for key in rows[0])

    tables = {key: rows for key, rows in value.items() if is_table(rows)}
    splits = {}
    for key, rows in value.items():
        if SPLIT_WORD.fullmatch(_split_name(key)) and isinstance(rows, list | dict):
            splits[key] = list(rows.values()) if isinstance(rows, dict) else rows
    if any(map(is_table, splits.values())):
        tables |= splits  # An empty split counts too, or another one would be read in its place.
    known = [key for key in value if fold(key) in source.header_names and key not in tables]
    if not known or (known == ["description"] and len(splits) > 1):  # a set's description is not a row's
        if len(tables) > 1 or tables.keys() & splits.keys():
            return tables[choose_split(source, tables, split or source.split)]
        if tables:
            return next(iter(tables.values()))
        return list(value.values()) if is_table(list(value.values())) else None
    is_indexed = all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in value.values())
    if len(known) > 1 and is_indexed:
        return [{key: cells.get(index) for key, cells in value.items()} for index in value[known[0]]]
    return None


# CSV and TSV


def _table(source: Source, text: io.TextIOWrapper) -> Rows:
    delimiter, header_line = _find_header(source, text)
    if header_line > 1:
        source.notes.append(f"header: line {header_line}; the lines above it were skipped")
    line, size = header_line, 0  # of the row that is being read, which may span several lines

    def row_lines() -> Iterator[str]:
        nonlocal size
        for part in itertools.islice(_lines(source, text), header_line - 1, None):
            size += len(part)
            if size > MAX_ROW_SIZE:
                refuse_large_row(source, f"line {line}")
            yield part

    def read_cells(quoting: Any) -> Iterator[list[str]]:
        nonlocal line, size
        line, size = header_line, 0
        reader = csv.reader(row_lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        for cells in reader:
            yield cells
            line, size = header_line + reader.line_num, 0

    csv.field_size_limit(MAX_ROW_SIZE)
    literal_quotes = delimiter == "\t" and _has_bare_quotes(read_cells(csv.QUOTE_MINIMAL))
    if literal_quotes:
        source.notes.append("quotation marks were read as text, since they do not enclose whole cells")
    table = read_cells(csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL)
    try:
        header = [name.strip(_BLANK) for name in next(table, [])]
        for name, count in Counter(header).items():
            if count > 1 and fold(name) in source.header_names:
                source.fail(f"line {line} names the column {name!r} twice", "rename one of them")
        while header and not header[-1]:
            header.pop()
        for cells in table:
            if any(cell.strip(_BLANK) for cell in cells[len(header) :]):
                cause = f"line {line} has {len(cells)} cells, but the header has {len(header)}"
                source.fail(cause, f"put double quotes around cells that hold {_DELIMITERS[delimiter]}")
            del cells[len(header) :]
            stripped = [cell.strip(_BLANK) for cell in cells]
            if any(stripped) and stripped != header:  # joined files repeat their header
                yield f"line {line}", dict(itertools.zip_longest(header, cells, fillvalue=""))
    except csv.Error:
        source.fail(f"line {line} has a stray or unclosed quote", 'close it, and write a quote inside a cell as ""')


def _find_header(source: Source, text: io.TextIOWrapper) -> tuple[str, int]:
    """Return the delimiter and number of the first line that names two known columns, else of the likeliest line."""
    best, best_rank = (",", 1), (0, False)
    for number, line in enumerate(itertools.islice(_lines(source, text), _HEADER_SEARCH_LINES), 1):
        for delimiter in _DELIMITERS:
            names = [fold(name).strip('"') for name in line[:_HEADER_SEARCH_WIDTH].split(delimiter)]
            known = sum(name in source.header_names for name in names)
            rank = (known, sum(map(bool, names)) > 1)
            if known >= 2:
                return delimiter, number
            if rank > best_rank:
                best, best_rank = (delimiter, number), rank
    return best


def _has_bare_quotes(table: Iterable[list[str]]) -> bool:
    """Tell whether a TSV file's quotes are text. A spreadsheet quotes cells as in CSV, but a script may not."""
    try:
        for _ in table:
            pass
    except csv.Error as error:
        return "expected after" in str(error)
    return False
