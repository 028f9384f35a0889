"""Records of any origin as one kind of file, which is read a row at a time.

Each line is a row's place in the original, a tab, and its JSON.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from millrace.data.formats import MAX_ROW_BYTES, Records, too_large
from millrace.data.rows import Layout, Row
from millrace.errors import Refusal

MAX_ROWS, MAX_BYTES = 50_000_000, 64 * 2**30


def write_table(name: str, records: Records, path: Path, layout: Layout) -> str:
    """Refuses the first bad row, and returns the table's SHA-256."""
    digest, rows, size = hashlib.sha256(), 0, 0
    with path.open("wb") as file:
        for rows, (place, text) in enumerate(records, 1):
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{name}, {place}")
            layout.read(name, place, text)
            digest.update(line := f"{place}\t{text}\n".encode())
            size += file.write(line)
            if rows > MAX_ROWS or size > MAX_BYTES:
                raise Refusal(f"{name} has over {MAX_ROWS:,} rows or {MAX_BYTES // 2**30} GiB")
    if not rows:
        raise Refusal(f"{name} has no rows")
    return digest.hexdigest()


class Table:
    """Holds 8 bytes of memory a row."""

    def __init__(self, name: str, path: Path, layout: Layout) -> None:
        self._name, self._path, self._layout = name, path, layout
        starts, offset = [np.zeros(1, np.int64)], 0
        with path.open("rb") as file:
            while chunk := file.read(2**22):
                starts.append(np.flatnonzero(np.frombuffer(chunk, np.uint8) == 10) + offset + 1)
                offset += len(chunk)
        self._offsets = np.concatenate(starts)[:-1]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Row:
        return next(self.rows(np.array([index])))

    def rows(self, indices: np.ndarray) -> Iterator[Row]:
        with self._path.open("rb") as file:
            for offset in self._offsets[indices]:
                file.seek(offset)
                place, _, text = file.readline()[:-1].decode().partition("\t")
                yield self._layout.read(self._name, place, text)
