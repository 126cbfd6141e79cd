"""Printing: users' text is never read as markup, and cannot steer the terminal."""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fedquantile.document import Block, Text, to_console
from fedquantile.errors import FedQuantileWarning, printable
from fedquantile.notes import Note, at_commands, listening

_PIPED_WIDTH = 120


def show(*parts: Block | Iterable[Block]) -> None:
    for part in parts:
        to_console(part if isinstance(part, Iterable) else [part], _console())


def say(text: str = "", lead: str = "") -> None:
    """One paragraph on standard output."""
    show(Text(text, lead))


def say_line(text: str) -> None:
    """A line that is to be copied, and so is never wrapped."""
    _console().print(printable(text), soft_wrap=True)


def complain(label: str, text: object) -> None:
    """One line on standard error."""
    print(f"{label}: {printable(' '.join(str(text).splitlines()))}", file=sys.stderr)


@contextmanager
def progress_bar(after_seconds: float = 0) -> Iterator[Callable[[str, float], None]]:
    """Yields `advance(what, fraction)`. The finished bar stays if the work took `after_seconds`.

    It is on standard output, so that standard error holds only warnings and errors.
    """
    console, start = _console(), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        redirect_stderr=sys.stderr.isatty(),
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=1.0)
    with bar if console.is_terminal else nullcontext():
        yield lambda what, fraction: bar.update(
            task, description=printable(what), completed=fraction
        )
        bar.update(task, description="Done", completed=1.0)
    if time.monotonic() - start >= after_seconds:
        console.print(bar)


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Print each distinct warning or remark once, as one line without a source location."""
    seen = set()

    def tell(note: Note) -> None:
        if note.text not in seen:
            seen.add(note.text)
            complain("warning" if note.warning else "note", note.text)

    # Other libraries, and other threads, raise Python's warnings.
    with at_commands(), listening(tell), warnings.catch_warnings():
        warnings.simplefilter("always", FedQuantileWarning)
        warnings.showwarning = lambda message, *_, **__: tell(Note(str(message), "Warning"))
        yield


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPED_WIDTH)
    return console
