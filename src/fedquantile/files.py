"""Reading and writing whole files, with errors that name them."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from fedquantile.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]

_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial|\.partial-[a-z0-9_]{8}")  # the second, of 0.1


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


def write_atomic(path: FilePath, data: bytes, *, private: bool = False) -> None:
    with open_atomic(path, private=private) as file:
        file.write(data)


@contextmanager
def open_atomic(path: FilePath, *, private: bool = False) -> Iterator[BinaryIO]:
    """A file to write, so that `path` holds either all of it or what it held before.

    Only its owner can read a `private` file.
    """
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Name another.")
    try:
        with aside(final.parent) as partial:
            partial.touch(0o600 if private else 0o666, exist_ok=False)
            with open(partial, "wb") as file:
                if final.exists() and not private:
                    partial.chmod(final.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, final)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the folder.") from None


@contextmanager
def aside(folder: Path) -> Iterator[Path]:
    """A hidden name in `folder` for an unfinished file or folder, which is removed afterwards.

    What a killed process left there may hold rows, and goes first. A lock shows what is in use.
    """
    with suppress(OSError):  # one may be allowed to write to a folder but not to list it
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
            with suppress(OSError), _held(folder / name):
                pass
    folder.stat()  # the lock would create it
    with _held(path := folder / f".{secrets.token_hex(8)}.partial"):
        yield path


@contextmanager
def _held(path: Path) -> Iterator[None]:
    """Lock `path`, or raise an `OSError` if it is in use, and remove it at the end."""
    from filelock import FileLock

    lock = FileLock(f"{path}.lock", blocking=False)
    lock.acquire()
    try:
        yield
    finally:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)
