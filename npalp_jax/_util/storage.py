"""Files that are written atomically, and versioned .npz archives that hold no pickle."""

import contextlib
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

from npalp_jax.errors import InputError

MAX_ARCHIVE_BYTES = 8 << 30  # unpacked
_DAMAGE = (ValueError, KeyError, EOFError, MemoryError, RuntimeError, OSError)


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
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` only once it is complete."""
    require_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".npalp-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=np.array(text), **arrays)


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
                return header, {name: np.asarray(archive[name]) for name in archive if name != "header"}
        except InputError:
            raise
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
            raise InputError(f"{path} is not an npalp {kind} file, or is damaged: {error}") from error
