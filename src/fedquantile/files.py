"""Reading and writing whole files, with errors that name them."""

import os
import secrets
from pathlib import Path
from typing import TypeAlias

from fedquantile.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]


def read_bytes(path: FilePath, most: int) -> bytes:
    """A file's content. One of more than `most` bytes is refused without being read whole."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > most
            data = b"" if too_large else file.read(most + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large or len(data) > most:
        raise InputError(f"{path} is over the limit of {most:,} bytes. Is it the right file?")
    return data


def write_atomic(path: FilePath, data: bytes) -> None:
    """Write `data` so that `path` holds either all of it or what it held before."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Name another.")
    partial = final.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        try:
            with open(partial, "xb") as file:
                if final.exists():
                    partial.chmod(final.stat().st_mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the folder.") from None
