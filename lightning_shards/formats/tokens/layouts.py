"""Where a file's tokens start, and their type: from a .npy header, llm.c's or lit-gpt's, an .idx, or the user."""

import io
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...storage.stored import StoredFile
from ..numpy import npy

# llm.c's header is 256 int32: one of these numbers, a version, and the number of tokens.
_LLMC_HEADER = 1024
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_EVALUATION = 20240522
# These two headers have a magic text, a version, a type's code, and the number of tokens or of sequences.
PACKED_MAGIC, _PACKED_HEADER = b"LITPKDS", struct.Struct("<7sQBQ")
_IDX_MAGIC, _IDX_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
# The older format of fairseq and Megatron, in which fairseq adds 1 to each token, and fairseq's Huffman codes.
_OTHER_IDX_MAGICS = b"TNTIDX", b"HUFFIDX"


class TokenLayout(NamedTuple):
    dtype: np.dtype[Any]
    start: int
    """In bytes."""
    tokens: int
    told_by: str | None = None
    """None if only the user has said what the type is."""


def layout_of(
    head: bytes, size: int, given: np.dtype[Any] | None, find_idx: Callable[[], StoredFile | None]
) -> TokenLayout:
    """`head` and `size` are of the decompressed file. A `ValueError` says what is wrong."""
    first = int.from_bytes(head[:4], "little")
    if head.startswith(npy.MAGIC):
        layout = _of_npy(head)
    elif first in _LLMC_TYPES:
        layout = TokenLayout(
            np.dtype(_LLMC_TYPES[first]), _LLMC_HEADER, int.from_bytes(head[8:12], "little"), "its header"
        )
    elif head.startswith(PACKED_MAGIC) and len(head) >= _PACKED_HEADER.size:
        _, _, code, tokens = _PACKED_HEADER.unpack_from(head)
        layout = TokenLayout(_type_of(code, "its header"), _PACKED_HEADER.size, tokens, "its header")
    elif first == _LLMC_EVALUATION:
        raise ValueError("it is one of llm.c's evaluation files, which hold labelled examples. Leave it out")
    elif head.startswith(b"PK\3\4"):
        raise ValueError("it is a zip, as torch.save and numpy.savez write. Save the tokens with numpy.save")
    elif idx := find_idx():
        layout = _of_idx(idx)
    elif given is None:
        raise ValueError(
            "it has no header, and no Megatron .idx beside it, so the type of its tokens is unknown. Pass the one that "
            'it was written with: dtype="uint16" for vocabularies of up to 65,536, and mostly "uint32" for larger ones'
        )
    elif size % given.itemsize:
        raise ValueError(
            f"its {size:,} bytes are no whole number of {given.name} tokens. Correct dtype=. Or {_CUT_OFF}"
        )
    else:
        return TokenLayout(given, 0, size // given.itemsize)
    # Signed and unsigned tokens of one width read alike.
    if given is not None and given.itemsize != layout.dtype.itemsize:
        raise ValueError(f"dtype={given.name!r} is given, but {layout.told_by} says {layout.dtype.name}. Leave it out")
    if (needed := layout.start + layout.tokens * layout.dtype.itemsize) != size:
        raise ValueError(
            f"{layout.told_by} says {layout.tokens:,} tokens of {layout.dtype.name}, which take {needed:,} bytes, and "
            f"it has {size:,}. The two do not belong together, or {_CUT_OFF}"
        )
    return layout


_CUT_OFF = "the file is cut off: copy or download it again"


def _of_npy(head: bytes) -> TokenLayout:
    text, start = npy.read_header(io.BytesIO(head).read)
    header = npy.parse_header(text)
    if len(header.shape) != 1 or header.dtype.kind not in "iu":
        raise ValueError(
            f"it holds {header.dtype} of shape {header.shape}, and tokens are integers in one dimension. For its rows "
            "as records, use Arrays(path)"
        )
    return TokenLayout(header.dtype, start, header.shape[0], "its header")


def _of_idx(idx: StoredFile) -> TokenLayout:
    """Megatron's or fairseq's. It has an int32 length for each sequence, and then an int64 byte offset for each.

    Sequences lie end to end, so the last one tells where the tokens stop.
    """

    def read(offset: int, size: int) -> bytes:
        with idx.open(offset, size) as stream:
            if len(data := stream.read(size)) < size:
                raise ValueError(f"its index {idx.name} is cut off. {npy.CORRUPT}")
        return data

    magic, version, code, sequences = _IDX_HEADER.unpack(read(0, _IDX_HEADER.size))
    if magic.startswith(_OTHER_IDX_MAGICS):
        raise ValueError(
            f"{idx.name} is an index in the lazy, cached or huffman format of fairseq or Megatron, whose .bin need not "
            "hold the plain tokens. Write the data with --dataset-impl mmap"
        )
    if (magic, version) != (_IDX_MAGIC, 1):
        raise ValueError(f"{idx.name} is not an mmap index of Megatron or fairseq. Move it away, and pass dtype=")
    dtype, tokens, start = _type_of(code, idx.name), 0, _IDX_HEADER.size
    if idx.size != start + 12 * sequences:
        start += 8  # Megatron also counts documents, and lists them at the end.
    if idx.size < start + 12 * sequences:
        raise ValueError(f"its index {idx.name} is cut off. {npy.CORRUPT}")
    if sequences:
        length = int.from_bytes(read(start + 4 * (sequences - 1), 4), "little")
        tokens = int.from_bytes(read(start + 12 * sequences - 8, 8), "little") // dtype.itemsize + length
    return TokenLayout(dtype, 0, tokens, idx.name)


def _type_of(code: int, told_by: str) -> np.dtype[Any]:
    if code not in _TYPES:
        raise ValueError(f"{told_by} gives type {code}, which is no type of integers")
    return np.dtype(_TYPES[code])


def likelier_type(head: bytes, dtype: np.dtype[Any]) -> str | None:
    """The type that a raw file's first tokens look like, if it is not this one."""
    tokens = np.frombuffer(head, dtype.str.replace("i", "u"), len(head) // dtype.itemsize)
    if len(tokens) < 64:
        return None
    # No vocabulary has 2 million tokens. A file of labels may hold -100.
    is_huge = dtype.itemsize > 2 and (tokens >= 1 << 21) & (tokens.view(dtype.str.replace("u", "i")) != -100)
    if 10 * np.count_nonzero(is_huge) > len(tokens):
        return "a narrower type"
    if dtype.kind == "i" and dtype.itemsize <= 2 and tokens.view(dtype).min() < -100:
        return "an unsigned type"
    # The upper half of a token below a million is under 16, and most lower halves are not.
    upper = 16 if dtype.itemsize == 2 else 1
    if dtype.itemsize < 8 and tokens[1::2].max() < upper and 8 * np.count_nonzero(tokens[::4] >= upper) > len(tokens):
        return "a wider type"
    return None
