"""Files that are written atomically, and versioned .npz archives that hold no pickle."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from npalp_jax._util.interrupts import cleaning_up
from npalp_jax.errors import InputError

MAX_ARCHIVE_BYTES = 8 << 30  # unpacked
_DAMAGE = (ValueError, KeyError, EOFError, MemoryError, RuntimeError, OSError)
_NOT_DATA = ("header", "allow_pickle")  # files that release 0.1 wrote on NumPy 2.0 or 2.1 hold the second


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before long work, if a file could not be written here."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it exists and is not a regular file")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise InputError(f"cannot write {path}: permission denied")


@contextlib.contextmanager
def draft_beside(path: Path, ending: str = ".tmp") -> Iterator[Path]:
    """Yield an unused name in the same folder. No file is left under it afterwards."""
    draft = path.with_name(f".npalp-{secrets.token_hex(8)}{ending}")
    with cleaning_up(lambda: draft.unlink(missing_ok=True)):
        yield draft


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` only once it is complete."""
    require_writable(path)
    target = Path(path).resolve()
    with draft_beside(target) as draft:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def free_names(path: Path) -> Iterator[Path]:
    """Yield those of name.ext, name-2.ext, ... that no file has just now."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return itertools.filterfalse(os.path.lexists, itertools.chain([path], numbered))


def move_to_free_name(draft: Path, path: Path) -> Path:
    """Give a file the first of the `free_names`, and return it. Of two processes, only one gets a name."""
    while True:
        name = next(free_names(path))
        with contextlib.suppress(FileExistsError):
            try:
                os.link(draft, name)
            except OSError:  # taken, or there are no hard links: then an empty file holds the name
                name.touch(exist_ok=False)
                draft.replace(name)
            draft.unlink(missing_ok=True)
            return name


def require_plain_zip(archive: zipfile.ZipFile) -> None:
    """Refuse the packing methods that Python unpacks with no bound on size."""
    if any(
        member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        for member in archive.infolist()
    ):
        raise InputError("only a zip whose members are stored or deflated is read")


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    header: Mapping[str, Any],
    arrays: Mapping[str, Any],
) -> None:
    text = json.dumps({"format": f"npalp {kind}", "version": version, **header})
    # `savez` would pickle these, and has no option against that before NumPy 2.2.
    for name, array in arrays.items():
        if np.asarray(array).dtype.hasobject:
            raise InputError(f"cannot save {name}: it holds Python objects, not numbers")
    with atomic_write(path) as file:
        np.savez(file, header=np.array(text), **arrays)


def read_archive(
    path: str | os.PathLike[str], kind: str, version: int
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays of an archive of this kind, written at `version` or before."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as index, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                require_plain_zip(index)
                if sum(member.file_size for member in index.infolist()) > MAX_ARCHIVE_BYTES:
                    raise InputError(
                        f"{path} unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB"
                    )
                header = json.loads(str(archive["header"])) if "header" in archive else None
                if not isinstance(header, dict) or header.get("format") != f"npalp {kind}":
                    raise InputError(f"{path} is not an npalp {kind} file")
                if header["version"] not in range(1, version + 1):
                    raise InputError(
                        f"{path} has format version {header['version']!r}, but this release reads up to "
                        f"{version}: upgrade npalp_jax"
                    )
                return header, {name: np.asarray(archive[name]) for name in archive if name not in _NOT_DATA}
        except InputError:
            raise
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
            raise InputError(f"{path} is not an npalp {kind} file, or is damaged: {error}") from error
