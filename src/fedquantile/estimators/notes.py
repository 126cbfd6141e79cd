"""Warnings held back as data, to be saved with a result or carried out of a worker."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fedquantile import errors
from fedquantile.exchange.message import Message


class Note(Message, frozen=True):
    """An assumption or a doubt that the result carries. `warning` names its class, if any."""

    text: str
    warning: str | None = None


@contextmanager
def recorded() -> Iterator[list[Note]]:
    """Hold back the library's warnings, as notes. Any other warning is raised again."""
    notes: list[Note] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield notes
    for warning in caught:
        if issubclass(warning.category, errors.FedQuantileWarning):
            notes.append(Note(str(warning.message), warning.category.__name__))
        else:
            warnings.warn(warning.message, stacklevel=1)


def warn_of(notes: Iterable[Note]) -> None:
    """Raise the notes that are warnings, as if from the caller of a public method."""
    for note in notes:
        if note.warning is not None:
            warnings.warn(note.text, getattr(errors, note.warning), stacklevel=3)
