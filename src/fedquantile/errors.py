"""Every refusal and warning of the library."""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FedQuantileError(Exception):
    """The base of every refusal."""


class InputError(FedQuantileError, ValueError):
    """The caller's rows, arguments or study cannot be used."""


class PolicyError(InputError):
    """The site's disclosure policy forbids a release. The text holds no data values."""


class SummaryError(InputError):
    """A file or message written elsewhere is damaged, foreign or incomplete."""


class NotIdentifiedError(InputError):
    """The rows or summaries do not determine what was asked for."""


class StepError(FedQuantileError, ValueError, AttributeError):
    """A method was called before a step that it needs."""


class SolverError(FedQuantileError, ArithmeticError):
    """A numerical method did not reach an answer that it could certify."""


class MissingExtraError(FedQuantileError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def naming(cls, extra: str, purpose: str) -> "MissingExtraError":
        """The error that says how to install `extra`, which `purpose` needs."""
        return cls(
            f"{purpose} needs the '{extra}' extra. In fedquantile's folder, run: "
            f'pip install ".[{extra}]"'
        )


class FedQuantileWarning(UserWarning):
    """The base of every warning."""


class DataWarning(FedQuantileWarning):
    """Rows or columns were left out, or a value was never seen in fitting."""


class DisclosureWarning(FedQuantileWarning):
    """The policy held something back, or a release may reveal rows."""


class InferenceWarning(FedQuantileWarning):
    """Estimates or standard errors rest on little information, or on an approximation."""


class HeterogeneityWarning(FedQuantileWarning):
    """The sites do not look like one population with common slopes."""


class UnitsWarning(FedQuantileWarning):
    """New rows seem to hold a missing code or other units, and those cells count as empty."""


class CalibrationWarning(FedQuantileWarning):
    """The calibration rows are too few, or hold labels that the model does not know."""


class SourceWarning(FedQuantileWarning):
    """A source was skipped or given little weight."""


@contextmanager
def naming(place: str | None, but: tuple[type[InputError], ...] = ()) -> Iterator[None]:
    """Put the name of a site or file in front of any refusal of input within the block."""
    try:
        yield
    except InputError as error:
        if place is None or isinstance(error, but) or str(error).startswith(place):
            raise
        raise type(error)(f"{place}: {error}") from None


def quoted(names: Iterable[object], most: int = 8) -> str:
    """Users' names for a message: quoted, with control characters escaped, and not too many."""
    shown = [repr(str(name)) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: object) -> str:
    """`text` with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in _REORDERING
        else character
        for character in str(text)
    )
