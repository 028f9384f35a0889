"""The records of a data file, each as its place and its JSON. The file's name says the format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from itertools import chain, count, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import ijson

from millrace.errors import Refusal

MAX_ROW_BYTES = 16 * 2**20
_HEADER_WITHIN = 20  # lines
_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_UNREAD = (".xls", ".xlsx", ".ods", ".zip", ".tar", ".tgz", ".7z", ".arrow", ".pkl", ".pickle")

Records = Iterator[tuple[str, str]]


def read_file(name: str, path: Path, column: str) -> Records:
    """A spreadsheet's header is the first line that has `column`."""
    plain = PurePosixPath(name.lower())
    opener = _OPENERS.get(plain.suffix)
    suffix = PurePosixPath(plain.stem).suffix if opener else plain.suffix
    if suffix in _UNREAD or (opener and suffix == ".parquet"):
        raise Refusal(f"{name}: save it as JSON Lines, JSON, CSV, TSV or plain Parquet")
    try:
        if suffix == ".parquet":
            yield from _parquet(name, path)
            return
        with (opener or open)(path, "rb") as file:
            if suffix in (".csv", ".tsv"):
                yield from _spreadsheet(name, _lines(name, file), column)
            elif (start := file.peek(4096)).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                file.read(start.index(b"["))
                yield from _array(name, file)
            else:
                lines = enumerate(map(str.strip, _lines(name, file)), 1)
                yield from ((f"line {number}", line) for number, line in lines if line)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise Refusal(f"{name} cannot be read: {error}") from None


def from_objects(name: str, records: Iterable[Any]) -> Records:
    for number, record in enumerate(records, 1):
        try:
            yield f"row {number}", json.dumps(record, default=_plain)
        except (TypeError, RecursionError) as error:
            raise Refusal(f"{name}, row {number}: {_culprit(record)}{error}") from None


def _plain(value: object) -> object:
    """What stands in JSON for a value that it has no type for."""
    if isinstance(value, bytes):
        raise TypeError("holds binary data, such as an image; Millrace trains on text only")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _culprit(record: Any) -> str:
    for field, value in record.items() if isinstance(record, dict) else ():
        try:
            json.dumps(value, default=_plain)
        except TypeError, RecursionError:
            return f"field {field!r} "
    return ""


def _lines(name: str, file: IO[bytes]) -> Iterator[str]:
    text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
    for number in count(1):
        if not (line := text.readline(MAX_ROW_BYTES + 1)):
            return
        try:
            size = len(line.encode())
        except UnicodeEncodeError:
            raise Refusal(f"{name}, line {number}: not UTF-8; save the file as UTF-8") from None
        if size > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {number}")
        yield line


def too_large(place: str) -> Refusal:
    return Refusal(f"{place}: a row may have at most {MAX_ROW_BYTES // 2**20} MiB")


class _Metered:
    """Ends a streaming parser's input when one row has taken too much of it."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file, self.rows, self.taken = name, file, 0, 0

    def read(self, size: int) -> bytes:
        if self.taken > MAX_ROW_BYTES:
            raise too_large(f"{self._name}, row {self.rows + 1}")
        self.taken += len(chunk := self._file.read(size))
        return chunk


def _array(name: str, file: IO[bytes]) -> Records:
    source = _Metered(name, file)
    try:
        # Without prefixes, which would grow with the square of the nesting.
        builder, depth = ijson.ObjectBuilder(), 0
        for event, value in islice(ijson.basic_parse(source), 1, None):
            depth += event.startswith("start") - event.startswith("end")
            if depth > 500:
                raise ijson.JSONError("it is nested too deeply")
            if depth >= 0:
                builder.event(event, value)
            if depth == 0:
                source.rows, source.taken = source.rows + 1, 0
                yield f"row {source.rows}", json.dumps(builder.value, default=float)
                builder = ijson.ObjectBuilder()
    except (ijson.JSONError, UnicodeDecodeError) as error:
        fault = str(error).partition("\n")[0]
        raise Refusal(f"{name}, row {source.rows + 1}: not a JSON array ({fault})") from None


def _parquet(name: str, path: Path) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(256, use_threads=False)
            yield from from_objects(name, (row for batch in batches for row in batch.to_pylist()))
    except (ArrowException, ValueError, OverflowError) as error:
        raise Refusal(f"{name} cannot be read as Parquet: {error}") from None


def _spreadsheet(name: str, lines: Iterator[str], column: str) -> Records:
    """Every cell stays text."""
    csv.field_size_limit(MAX_ROW_BYTES)
    head = list(islice(lines, _HEADER_WITHIN))
    skipped, separator = _find_header(name, head, column)
    padded = f"{separator} " in head[skipped]  # so the space is the writer's habit, not a value's
    reader = csv.reader(
        chain(head[skipped:], lines), delimiter=separator, skipinitialspace=padded, strict=True
    )
    place = f"line {skipped + 1}"
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [cell for cell in header if cell and header.count(cell) > 1]:
            raise csv.Error(f"two columns are named {twice[0]!r}")
        width = max(index for index, cell in enumerate(header, 1) if cell)
        while True:
            place = f"line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            filled = any(map(str.strip, cells))
            if not filled or [cell.strip() for cell in cells] == header:
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise csv.Error(
                    f"it has {len(cells)} cells and the header has {width}; put quotes around "
                    f"a cell that holds {separator!r}"
                )
            named = zip(header, cells, strict=False)
            yield place, json.dumps({field: cell for field, cell in named if field})
    except csv.Error as error:
        raise Refusal(f"{name}, {place}: {error}") from None


def _find_header(name: str, lines: list[str], column: str) -> tuple[int, str]:
    """How many lines stand above the header, and its separator."""
    separators = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    for index, line in enumerate(lines):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if column.lower() in (cell.strip().lower() for cell in cells):
                return index, separator
    raise Refusal(
        f"{name}, line 1: no header has a column {column!r}; the file begins "
        f"{''.join(lines[:1]).strip()!r:.120}. Name the prompt's column in columns.prompt."
    )
