"""Warnings and remarks: raising them, or holding them back to be saved with a result."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec
from msgspec.structs import replace

from fedquantile import errors

_PACKAGE = os.path.dirname(__file__) + os.sep
_MOST_NAMED = 40
_KEPT_BACK = "A note that may quote its rows was shown at the time, and is not kept here."


class Note(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A warning, whose class `warning` names, or else an assumption or a remark."""

    text: str
    warning: str | None = None
    site: str = ""  # whose rows it is of
    topic: str = ""  # the same without any count or value of a site's rows: see `shareable`


_at_commands: ContextVar[bool] = ContextVar("at_commands", default=False)
_listener: ContextVar[Callable[[Note], None] | None] = ContextVar("listener", default=None)


def warn(
    category: type[errors.FedQuantileWarning], text: str, *, site: str = "", topic: str = ""
) -> None:
    """Give a warning to the listener, or else raise it at the line that called the library."""
    if listener := _listener.get():
        listener(Note(text, category.__name__, site, topic))
        return
    frame, depth = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(text, category, stacklevel=depth)


def remark(text: str, *, topic: str = "") -> None:
    """Tell the listener, if there is one, of something that is no fault."""
    if listener := _listener.get():
        listener(Note(text, topic=topic))


def warn_of(notes: Iterable[Note]) -> None:
    """Raise those of the notes that are warnings, `gathered`."""
    for note in gathered(notes):
        if note.warning is not None:
            warn(getattr(errors, note.warning), note.text, site=note.site, topic=note.topic)


def shareable(notes: Sequence[Note]) -> list[Note]:
    """Notes on single sites' rows, for a result that others will read: only their topics.

    One with no topic is taken to be private, and is told now to whoever holds the rows.
    """
    private = [note for note in notes if not note.topic]
    warn_of(private)
    for note in gathered(note for note in private if not note.warning):
        remark(note.text)
    safe = (n if n.topic else Note("", site=n.site, topic=_KEPT_BACK) for n in notes)
    return [replace(note, text=f"Site {note.site!r}: {note.topic}") for note in safe]


def gathered(notes: Iterable[Note]) -> list[Note]:
    """The distinct notes, with one for all on a topic that three or more sites share."""
    kinds: dict[tuple[str, str | None], list[Note]] = {}
    for note in dict.fromkeys(notes):
        kinds.setdefault((note.topic or note.text, note.warning), []).append(note)
    result: list[Note] = []
    for alike in kinds.values():
        first, *others = dict.fromkeys(note.site for note in alike)
        if len(others) < 2:
            result += {note.text: note for note in alike}.values()
            continue
        likewise = f"Likewise {len(others)} other sites: {errors.quoted(others, _MOST_NAMED)}."
        result.append(Note(f"{alike[0].text} {likewise}", alike[0].warning, first))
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
        topic = note.topic and f"{which}: {note.topic}"
        result.append(replace(note, text=f"{which}: {note.text}", topic=topic))
    return result


def either(argument: str, flag: str) -> str:
    """A remedy as its reader would type it: an argument in Python, or a command's flag."""
    return flag if _at_commands.get() else argument


def option(name: str, value: object = None) -> str:
    """`either` for a setting that has one name in both, such as `site=` and `--site`."""
    argument = f"{name}={'' if value is None else repr(value)}"
    typed = "" if value is None or value is True else f" {value}"
    return either(argument, f"--{name.replace('_', '-')}{typed}")


@contextmanager
def at_commands(active: bool = True) -> Iterator[None]:
    """Within the block, remedies name the commands' flags."""
    token = _at_commands.set(active)
    try:
        yield
    finally:
        _at_commands.reset(token)


def is_at_commands() -> bool:
    return _at_commands.get()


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
