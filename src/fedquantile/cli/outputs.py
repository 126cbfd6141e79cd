"""Checks on where a command will write, made before it does any work."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from fedquantile.errors import InputError
from fedquantile.files import write_atomic


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Refuse an output that is an input, another output, a folder, or in no folder."""
    taken = {_identity(Path(path)): "an input" for path in inputs if path is not None}
    for path in outputs:
        if path is None:
            continue
        if clash := taken.get(_identity(path)):
            raise InputError(f"The output {path} is also {clash}. Name another file.")
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise InputError(f"The folder of {path} does not exist. Create it, or name another.")
        _require_writable(path)
        taken[_identity(path)] = "another output"


def check_folder(folder: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """Refuse a folder that is a file, or in which writing `names` would replace an input."""
    if folder.is_dir():
        check_outputs((folder / name for name in names), inputs)
    elif folder.exists():
        raise InputError(f"The output {folder} is a file. Name a folder.")


def keep_copy(path: Path, content: bytes) -> Path | None:
    """Before `content` replaces a file that a person may have edited, copy it to a new name."""
    if not path.is_file() or (old := path.read_bytes()) == content:
        return None
    copies = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    copy = next(copy for copy in copies if not copy.exists() or copy.read_bytes() == old)
    write_atomic(copy, old)
    return copy


def _require_writable(path: Path) -> None:
    """On Windows, a file that is open in Excel can be neither written nor replaced."""
    try:
        if path.is_file() and os.access(path, os.W_OK):
            path.open("r+b").close()
    except PermissionError:
        raise InputError(
            f"Cannot write {path}: another program has it open. Close it, or name another."
        ) from None


def _identity(path: Path) -> object:
    """The same for links to one file, and for its name in another case where that is the same."""
    try:
        status = path.stat()
    except OSError:
        status = None
    if status is None or not status.st_ino:  # on some network drives, every file's is 0
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino
