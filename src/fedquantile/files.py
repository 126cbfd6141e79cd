"""Reading and writing whole files, with errors that name them."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from fedquantile.errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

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
    with _writing(path), aside(final.parent) as partial:
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        with open(partial, "wb") as file:
            if final.exists() and not private:
                partial.chmod(final.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, final)


@contextmanager
def all_or_nothing(paths: Iterable[FilePath | None]) -> Iterator[None]:
    """If the block fails, put these files back as they were, so that no two results are mixed."""
    finals = {Path(os.path.realpath(path)) for path in paths if path is not None}
    with ExitStack() as stack:
        # Copied beforehand, since putting them back must work on a full disk.
        places, copies = {}, {}
        for final in filter(os.path.isfile, finals):
            with _writing(final):
                if final.parent not in places:
                    places[final.parent] = stack.enter_context(aside(final.parent))
                    places[final.parent].mkdir(0o700)
                copies[final] = shutil.copyfile(final, places[final.parent] / final.name)
                with suppress(OSError):  # some drives have no file rights
                    shutil.copystat(final, copies[final])
        try:
            yield
        except BaseException:
            for final in finals:
                if final not in copies:
                    if os.path.isfile(final):
                        final.unlink()
                elif not final.is_file() or final.read_bytes() != copies[final].read_bytes():
                    os.replace(copies[final], final)
            raise


@contextmanager
def _writing(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the folder.") from None


@contextmanager
def aside(folder: Path) -> Iterator[Path]:
    """A hidden name in `folder` for an unfinished file or folder, which is removed afterwards.

    What a killed process left there may hold rows, and goes first. A lock shows what is in use,
    so on a drive without locks all of that stays.
    """
    folder.stat()  # the lock would create it
    path = folder / f".{secrets.token_hex(8)}.partial"
    lock = None
    try:
        if lock := _lock(path):
            with suppress(OSError):  # one may be allowed to write to a folder but not to list it
                for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
                    if abandoned := _lock(folder / name):
                        _remove(folder / name, abandoned)
        yield path
    finally:
        _remove(path, lock)


def _lock(path: Path) -> "BaseFileLock | None":
    """The lock on `path`, unless it is in use or the drive has no locks."""
    from filelock import FileLock

    lock = FileLock(f"{path}.lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError:
        return None
    return lock


def _remove(path: Path, lock: "BaseFileLock | None") -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    if lock is not None:
        lock.release()
    with suppress(OSError):
        os.unlink(f"{path}.lock")
