"""Warnings and remarks: raising them, or holding them back to be saved with a result."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec

from fedquantile import errors

_PACKAGE = os.path.dirname(__file__) + os.sep


class Note(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A warning, whose class `warning` names, or else an assumption or a remark."""

    text: str
    warning: str | None = None


_listener: ContextVar[Callable[[Note], None] | None] = ContextVar("listener", default=None)


def warn(category: type[errors.FedQuantileWarning], text: str) -> None:
    """Give a warning to the listener, or else raise it at the line that called the library."""
    if listener := _listener.get():
        listener(Note(text, category.__name__))
        return
    frame, depth = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(text, category, stacklevel=depth)


def remark(text: str) -> None:
    """Tell the listener, if there is one, of something that is no fault."""
    if listener := _listener.get():
        listener(Note(text))


def warn_of(notes: Iterable[Note]) -> None:
    """Raise those of the notes that are warnings."""
    for note in notes:
        if note.warning is not None:
            warn(getattr(errors, note.warning), note.text)


@contextmanager
def listening(listener: Callable[[Note], None]) -> Iterator[None]:
    """Within the block, `listener` gets every note in place of Python's warnings."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def recorded() -> Iterator[list[Note]]:
    """Within the block, notes are held back in the list that this yields."""
    notes: list[Note] = []
    with listening(notes.append):
        yield notes
