"""A text file's bytes, unpacked and within the limits."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from npalp_jax._util.storage import require_plain_zip
from npalp_jax.errors import InputError
from npalp_jax.logs.limits import Budget, check_size
from npalp_jax.logs.options import option

BLOCK = 1 << 20
MOST_HELD = 256 << 20  # of a packed file that is still being measured; a longer one is unpacked twice
HEADER_LINES = 1000  # that the limit on rows allows for
UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}


def unpacked(path: Path, encoding: str, budget: Budget) -> tuple[pa.Buffer, int]:
    """Return the text as UTF-8 without a byte-order mark, and its number of lines."""
    try:
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    except LookupError as error:
        raise InputError(f"{option('encoding')}: {error}") from error
    rows, size = budget.rows, budget.size

    def count(block: bytes | memoryview) -> None:
        codes = np.frombuffer(block, np.uint8)
        budget.spend(
            int(np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r"))), len(block)
        )

    budget.rows -= HEADER_LINES
    with _unpacking(path) as stream:
        text = _mapped(path, count) if stream is None else _held(stream, count)
    if text is None:
        with _unpacking(path) as stream:
            text = pa.py_buffer(stream.read(budget.size - size))
    budget.rows += HEADER_LINES
    if not is_utf8:
        text = pa.py_buffer(decode(text, encoding).encode())
    return text[3:] if text[:3].to_pybytes() == codecs.BOM_UTF8 else text, budget.rows - rows


def _mapped(path: Path, count: Callable[[memoryview], None]) -> pa.Buffer:
    check_size(size=path.stat().st_size)
    text = pa.memory_map(str(path)).read_buffer()
    for start in range(0, len(text), BLOCK):
        count(memoryview(text)[start : start + BLOCK])
    return text


def _held(stream: IO[bytes], count: Callable[[bytes], None]) -> pa.Buffer | None:
    """Measure a whole stream, and return its bytes unless they are too many to hold before that is done."""
    held = bytearray()
    while block := stream.read(BLOCK):
        count(block)
        if len(held) <= MOST_HELD:
            held += block
    return pa.py_buffer(held) if len(held) <= MOST_HELD else None


def decode(text: bytes | pa.Buffer, encoding: str = "utf-8") -> str:
    try:
        return str(text, encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"not a log in a known format, nor {encoding} text. For other text, pass its "
            f"{option('encoding')}, such as cp1252 or utf-16"
        ) from error


@contextlib.contextmanager
def _unpacking(path: Path) -> Iterator[Any]:
    """Yield a stream of the unpacked bytes, or None for a file that is not packed."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        start = file.peek(6)
        if start.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            require_plain_zip(archive)
            yield stack.enter_context(archive.open(zip_members(archive)[0]))
            return
        for magic, unpack in UNPACKERS.items():
            if start.startswith(magic):
                yield stack.enter_context(unpack(file))
                return
        yield None


def zip_members(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
