"""Warnings and remarks: raising them, or holding them back to be saved with a result."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec

from fedquantile import errors

_PACKAGE = os.path.dirname(__file__) + os.sep
_NAME = r"""(?P<name>(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_SITE = re.compile(rf"\b(?:[Ss]ite|[Ss]ource|Personalizing) {_NAME}")
_FIGURES = re.compile(rf"""{_NAME}|\([^()'"]*\)|-?\d[\d,.]*(?:e[-+]?\d+)?""")
_MOST_NAMED = 40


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
    """Raise those of the notes that are warnings, `gathered`."""
    for note in gathered(notes):
        if note.warning is not None:
            warn(getattr(errors, note.warning), note.text)


def gathered(notes: Iterable[Note]) -> list[Note]:
    """The distinct notes, with one for all that say the same of three or more sites.

    They say the same if they differ only in the site's name, in numbers and within brackets.
    """
    kinds: dict[tuple[str, str | None], list[tuple[Note, str]]] = {}
    for note in dict.fromkeys(notes):
        site = _SITE.search(note.text)
        text = note.text
        if site:
            text = _FIGURES.sub(lambda part: part["name"] or "#", text.replace(site[0], "@"))
        kinds.setdefault((text, note.warning), []).append((note, site["name"] if site else ""))
    result = []
    for alike in kinds.values():
        _, *others = dict.fromkeys(site for _, site in alike)
        if len(others) < 2:
            result += [note for note, _ in alike]
            continue
        note = alike[0][0]
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        names = ", ".join(others[:_MOST_NAMED]) + more
        result.append(
            Note(f"{note.text} Likewise {len(others)} other sites: {names}.", note.warning)
        )
    return result


def by_model(notes: Mapping[str, Iterable[Note]]) -> list[Note]:
    """Each distinct note once, with the names of the models of which it is true."""
    models: dict[Note, list[str]] = {}
    for name, own in notes.items():
        for note in dict.fromkeys(own):
            models.setdefault(note, []).append(name)
    result = []
    for note, names in models.items():
        which = f"Model{'s' * (len(names) > 1)} {errors.quoted(names, len(names))}"
        which = "All models" if 1 < len(names) == len(notes) else which
        result.append(Note(f"{which}: {note.text}", note.warning))
    return result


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
