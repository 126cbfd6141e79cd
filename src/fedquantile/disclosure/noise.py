"""The secret noise that every figure carries when it leaves a site.

It is drawn from the site's key and a hash of the rows' values. So the same rows give the same file,
however they were saved, and any other version of them gets fresh noise that hides the difference.
"""

import hashlib
import hmac
import os
import secrets
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from scipy.sparse import csc_array

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError
from fedquantile.files import write_atomic
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

_KEY_BYTES = 32
_MIXERS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9))
_MOST_MIXTURES = 2**17
_MOST_ENTRIES = 2**20  # of a mixing matrix, beyond four for each row
_USUAL_SIZE = 1 / 3


def home() -> Path:
    """Where the site keeps its key and its log."""
    return Path(os.environ.get("FEDQUANTILE_HOME") or Path.home() / ".fedquantile")


def site_key() -> bytes:
    """The site's secret, which is made on first use and never leaves."""
    path = home() / "site.key"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    write_atomic(path, secrets.token_hex(_KEY_BYTES).encode(), private=True)
        key = bytes.fromhex(path.read_text("ascii"))
    except OSError as error:
        raise InputError(
            f"Cannot use the site's key, {path}: {error.strerror}. Set FEDQUANTILE_HOME to a "
            "folder of your own."
        ) from None
    except ValueError:
        key = b""
    if len(key) != _KEY_BYTES:
        raise InputError(
            f"The site's key, {path}, is damaged. Restore it from a copy, or delete it and "
            "summarize again."
        )
    return key


def rehearsal_key(seed: int = 0) -> bytes:
    """A key that is no secret, for sites that are simulated on one machine."""
    return hashlib.sha256(f"rehearsal {seed}".encode()).digest()


def derived(secret: bytes, *purpose: object) -> bytes:
    return hmac.digest(secret, repr(purpose).encode(), "sha256")


@dataclass(frozen=True, repr=False)
class Noise:
    """Draws that only the site can repeat. With a `size` of 0 every figure is left exact."""

    secret: bytes
    size: float
    own: str = ""  # what half of the weights' and mixtures' variance is drawn for

    def of(self, *purpose: object) -> "Noise":
        """Independent noise."""
        return Noise(derived(self.secret, *purpose), self.size)

    def sharing(self, own: str) -> "Noise":
        """For one of many fits on the same people.

        Half of its variance is common to them all, so that they cannot be averaged. The rest is its
        own, so that two which differ by a person cannot be subtracted.
        """
        return Noise(self.secret, self.size, own)

    def generator(self, *purpose: object) -> np.random.Generator:
        return np.random.default_rng(int.from_bytes(derived(self.secret, *purpose)))

    def weights(self, people: Ints) -> Floats:
        """For each row, its person's secret weight, of mean 1 and standard deviation `size`."""
        if not self.size:
            return np.ones(len(people))
        variance, count = self.size**2, people.max(initial=0) + 1
        halves = (rng.gamma(0.5 / variance, variance, count) for rng in self._halves("weights"))
        return np.asarray(sum(halves))[people]

    def count(self, count: int, fewest: int) -> int:
        """Rounded at random to fives; 0 if it is, or then looks, smaller than `fewest`."""
        shown = count
        if self.size:
            shown = 5 * int(count / 5 + self.generator("count", int(count)).random())
        return int(shown) if min(count, shown) >= fewest else 0

    def blur(self, shape: tuple[int, ...], *purpose: object) -> Floats:
        """A little more noise, in standard errors, so that no equation holds exactly."""
        return self.size / 3 * self.generator("blur", *purpose, self.own).standard_normal(shape)

    def mixtures(self, people: int, terms: int) -> float:
        """How many random mixtures of the people may stand behind a matrix of so many terms.

        A person of leverage h shows in m of them with a signal-to-noise ratio of h √(m / 2).
        """
        if not self.size:
            return np.inf
        # A power of two where the terms decide, so that models of about one size share their noise.
        by_leverage = 2 ** np.floor(np.log2(8 * (people / terms) ** 2))
        most = min(3 * people, by_leverage, _MOST_MIXTURES) * (_USUAL_SIZE / self.size) ** 2
        return float(max(int(most), 2 * terms + 4))

    def mixed(self, vectors: Floats, mixtures: float, *purpose: object) -> Floats:
        """Σ v vᵀ over the rows of (..., rows, terms), from secret Gaussian mixtures of the rows.

        It is unbiased, semi-definite and the same in any basis, so no choice of terms isolates
        anyone. Its error is about that of a covariance of so many further rows.
        """
        (rows, terms), mixing = vectors.shape[-2:], None
        if np.isfinite(mixtures):
            rng, own = self._halves("mixtures", mixtures, *purpose)
            each = int(np.clip(_MOST_ENTRIES // rows, 4, 32))
            entries = rng.normal(own.standard_normal(rows * each)) / np.sqrt(2 * each)
            places = rng.integers(int(mixtures), size=rows * each)
            starts = np.arange(rows + 1) * each
            mixing = csc_array((entries, places, starts), (int(mixtures), rows)).tocsr()
        products = np.empty((*vectors.shape[:-2], terms, terms))
        for at in np.ndindex(vectors.shape[:-2]):  # one at a time, since the mixtures are large
            mixed = vectors[at] if mixing is None else mixing @ vectors[at]
            products[at] = mixed.T @ mixed
        return products

    def _halves(self, *purpose: object) -> tuple[np.random.Generator, np.random.Generator]:
        return self.generator(*purpose), self.generator(*purpose, self.own)


def rounded(figures: Any, error: Any) -> Any:
    """To the decimal place that is at most a quarter of their `error`."""
    places = np.floor(np.log10(np.where(error > 0, error, 1) / 4))
    near = np.rint(figures / 10**places)
    decimal = np.where(places < 0, near / 10.0 ** np.abs(places), near * 10.0 ** np.abs(places))
    return np.where(error > 0, decimal, figures) + 0.0


def cell_hashes(rows: Rows) -> list[Any]:
    """For the outcome and then each column, a hash of each row's value."""
    hashes = [_hashes(rows.y, rows.classes)]
    for table in filter(None, (rows.table, rows.other_outcomes)):
        hashes += map(_hashes, table.values, (column.levels for column in table.columns))
    return hashes


def fingerprints(terms: Table, y: Floats) -> list[int]:
    """Of a model's outcome and terms, by their values alone."""
    each = map(_hashes, (y, *terms.values), ((), *(column.levels for column in terms.columns)))
    return sorted(int(scrambled(one).sum()) for one in each)


def canonical_order(rows: Rows) -> tuple[Ints, bytes]:
    """An order of the rows, and a hash of them, that depend on their values and on nothing else."""
    outcome, *columns = cell_hashes(rows)
    roles = [rows.weights / (rows.weights.max(initial=0) or 1)]
    roles += [] if rows.event is None else [rows.event.astype(float)]
    each = scrambled(outcome)
    for values in roles:
        each = scrambled(each + _hashes(values, ()))
    # Each column is known by all its values, so that its name and place do not matter.
    each = scrambled(
        each + sum(scrambled(one + scrambled(one).sum(keepdims=True)) for one in columns)
    )
    for codes in (rows.strata, rows.clusters):
        if codes is not None:
            units = np.zeros(codes.max(initial=0) + 1, np.uint64)
            np.add.at(units, codes, each)
            each = scrambled(each + units[codes])
    people = np.zeros(rows.n_people, np.uint64)
    np.add.at(people, rows.people, each)
    order = np.lexsort([each, rows.people * (rows.ids is not None), people[rows.people]])
    content = people[rows.people][order].tobytes() + each[order].tobytes()
    return order, hashlib.sha256(content).digest()


def scrambled(bits: Any) -> Any:
    bits = bits * _MIXERS[0]
    return (bits ^ (bits >> np.uint64(31))) * _MIXERS[1]


def _hashes(values: Any, levels: tuple[str, ...]) -> Any:
    if levels:
        codes = [zlib.crc32(level.encode()) for level in (*levels, "")]  # an empty cell is -1
        return scrambled(np.array(codes, np.uint64)[values])
    # Single precision, so that the same table exported again hashes the same.
    with np.errstate(over="ignore"):
        singles = np.nan_to_num(values + 0.0, nan=np.inf).astype(np.float32)
    return scrambled(singles.view(np.uint32).astype(np.uint64))
