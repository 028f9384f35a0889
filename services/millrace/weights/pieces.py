"""A version as messages of bounded size: all of its values, or those that changed."""

from collections.abc import Iterator, Mapping, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from millrace.engines.host_copy import HostCopy, Slot
from millrace.weights.v1 import weights_pb2 as wire

PIECE_BYTES = 2**20
_BOUNDED: dict[int, int] = {
    zstd.DecompressionParameter.window_log_max: PIECE_BYTES.bit_length() - 1
}

Bits = NDArray[np.signedinteger[Any]]


def bits(tensors: Mapping[str, Tensor]) -> list[Bits]:
    """Flat integer views, so that comparing is exact even for NaN and signed zeros."""
    integers = {2: torch.int16, 4: torch.int32}
    return [t.view(-1).view(integers[t.element_size()]).numpy() for t in tensors.values()]


def checksum(arrays: Sequence[Bits]) -> int:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(array.data)
    return digest.intdigest()


def describe_tensors(tensors: Mapping[str, Tensor]) -> list[wire.TensorInfo]:
    return [
        wire.TensorInfo(name=name, dtype=str(t.dtype).removeprefix("torch."), shape=t.shape)
        for name, t in tensors.items()
    ]


def allocate(infos: Sequence[wire.TensorInfo]) -> HostCopy:
    """Raises ValueError for tensors that cannot be. Memory is taken only as it is written."""
    try:
        return HostCopy([Slot(info.name, info.dtype, tuple(info.shape)) for info in infos])
    except (KeyError, OSError, OverflowError, RuntimeError, TypeError) as error:
        raise ValueError(f"a snapshot lists tensors that cannot be held: {error}") from None


def whole(arrays: Sequence[Bits]) -> Iterator[wire.Piece]:
    """The pieces of a snapshot."""
    for index, array in enumerate(arrays):
        for start, values in _spans(array):
            yield wire.Piece(tensor=index, start=start, values=values.tobytes())


def changes(new: Sequence[Bits], old: Sequence[Bits]) -> list[wire.Piece]:
    """The pieces of a delta. The learner waits for them, so they are found on all its cores."""

    def of(index: int) -> list[wire.Piece]:
        compressor, found = zstd.ZstdCompressor(level=1), []
        for start, values in _spans(new[index]):
            before = old[index][start : start + len(values)]
            differs, piece = values != before, wire.Piece(tensor=index, start=start)
            if (count := np.count_nonzero(differs)) > len(values) // 2:
                piece.values = values.tobytes()
            elif count:
                # Most weights that change move to a neighbour, which differs in one byte.
                elements = np.flatnonzero(differs)
                within = np.flatnonzero((values[elements] ^ before[elements]).view(np.uint8) != 0)
                size = values.itemsize
                places = elements[within // size] * size + within % size
                gaps = np.diff(places, prepend=0).astype("<u4").view(np.uint8).reshape(-1, 4)
                piece.gaps = compressor.compress(gaps.T.tobytes(), compressor.FLUSH_FRAME)
                piece.values = values.view(np.uint8)[places].tobytes()
            found += [piece] if count else []
        return found

    if sum(array.nbytes for array in new) < 16 * PIECE_BYTES:
        return list(chain.from_iterable(map(of, range(len(new)))))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return list(chain.from_iterable(threads.map(of, range(len(new)))))


def _spans(array: Bits) -> Iterator[tuple[int, Bits]]:
    size = PIECE_BYTES // array.itemsize
    return ((start, array[start : start + size]) for start in range(0, len(array), size))


def patch(arrays: Sequence[Bits], piece: wire.Piece) -> None:
    """Writes a piece in place. Raises ValueError if it does not fit."""
    if piece.tensor >= len(arrays):
        raise ValueError(f"there is no tensor {piece.tensor}")
    array = arrays[piece.tensor]
    target = array[piece.start : piece.start + PIECE_BYTES // array.itemsize].view(np.uint8)
    values = np.frombuffer(piece.values, np.uint8)
    places: slice | NDArray[np.intp] = slice(None)
    expected = len(target)
    if piece.gaps:
        try:
            planes = zstd.ZstdDecompressor(options=_BOUNDED).decompress(piece.gaps, 4 * expected)
        except zstd.ZstdError as error:
            raise ValueError(str(error)) from None
        gaps = np.frombuffer(planes, np.uint8).reshape(4, -1).T.copy().view("<u4")
        places = gaps.cumsum(dtype=np.intp)
        expected = int(np.count_nonzero(places < len(target)))
        places = places[:expected]
    if len(values) != expected:
        raise ValueError(f"a piece has {len(values)} bytes for {expected} places")
    target[places] = values
