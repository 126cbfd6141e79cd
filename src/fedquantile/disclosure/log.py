"""A site's own record of what it released. It stays at the site, and refuses what is too much.

Each version of the rows gets fresh noise, so many versions could be averaged. The log knows the
same people again by histograms of their hashed values, whatever the study, the site or a column is
called.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from msgspec import Meta
from scipy.special import chdtr

from fedquantile._version import __version__
from fedquantile.disclosure import codec
from fedquantile.disclosure.noise import cell_hashes, home, scrambled
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import DisclosureWarning, InputError, PolicyError
from fedquantile.files import FilePath, all_or_nothing, write_atomic
from fedquantile.notes import warn
from fedquantile.tables.rows import Rows

_WAIT_SECONDS = 120
_BUCKETS = 128
_FEWEST_TO_RECOGNISE = 50
_COINCIDENCE = 1e-9  # the chance below which a likeness is not that of unrelated tables
_Count: TypeAlias = Annotated[int, Meta(ge=0, le=10**12)]
_Histogram: TypeAlias = Annotated[list[_Count], Meta(min_length=_BUCKETS, max_length=_BUCKETS)]
# For each kind of file, the setting that caps it.
_CAPS = {"summary": "max_releases", "score-summary": "max_releases", "sealed-answer": "max_answers"}


class Entry(msgspec.Struct, omit_defaults=True):
    time: str
    site: str
    study: str | None
    kind: str
    to: str
    rows: int
    bytes: int
    sha256: str
    software: str
    sketch: dict[str, _Histogram]
    exact: str = "figures"  # which exact figures of these people it holds; empty for none
    request: str = ""  # the hash of the one that it answers
    roster: dict[str, str] = {}  # each site's key, if the site confirmed them
    uncounted: str = ""  # a hash of the study and roster, if it came before their counts
    counted: str = ""  # the roster's code if it came after; or the study, for an unconfirmed one


def default_path() -> Path:
    return home() / "releases.jsonl"


def sketch_of(rows: Rows) -> dict[str, list[int]]:
    """A histogram of each column's hashed values, and one of the whole rows'."""
    hashes = cell_hashes(rows)
    hashes.append(scrambled(sum(map(scrambled, hashes))))
    buckets = ((one // np.uint64(2**64 // _BUCKETS)).astype(np.int64) for one in hashes)
    return {str(j): np.bincount(one, minlength=_BUCKETS).tolist() for j, one in enumerate(buckets)}


def mostly_the_same(one: Mapping[str, list[int]], other: Mapping[str, list[int]]) -> bool:
    """Whether most columns of two tables agree far better than two samples' would.

    Between tables that share a part ρ of their people, χ² is about 1 − ρ times its degrees of
    freedom.
    """
    if not one or not other or one == other:
        return bool(one and other)
    a, b = np.array([*one.values()], float)[:, None], np.array([*other.values()], float)[None]
    first, second, both = a.sum(axis=2, keepdims=True), b.sum(axis=2, keepdims=True), a + b
    share = first / np.maximum(first + second, 1)
    # The twelfth is the variance of rounding: whole counts can agree exactly by chance.
    squares = (np.square(a - share * both) + 1 / 12) * (both > 0)
    statistic = (squares / np.maximum(both * share * (1 - share), 1e-9)).sum(axis=2)
    df = np.maximum((both > 0).sum(axis=2) - 1, 1e-9)
    best = np.arange(len(df)), chdtr(df, statistic).argmin(axis=1)
    alike = statistic[best] < 0.55 * df[best]
    if not alike.any():
        return False
    # Choosing the best of the other's columns makes a likeness so much less surprising.
    chance = chdtr(df[best][alike].sum(), statistic[best][alike].sum()) * float(len(other)) ** min(
        alike.sum(), 50
    )
    return bool(chance < _COINCIDENCE)


class ReleaseLog:
    """The log at `path`, as it bears on releases about one site's people."""

    def __init__(self, data: ScreenedRows, path: Path) -> None:
        self.path, self._site, self._policy, self._rows = path, data.site, data.policy, len(data)
        self._study = data.study.fingerprint if data.study else None
        self._sketch = sketch_of(replace(data, table=data.observed))
        self._seen: dict[bytes, Entry | None] = {}  # by line; None unless it is of these people

    def earlier(self) -> list[Entry]:
        """The releases about mostly the same people, the oldest first."""
        try:
            lines = [line for line in self.path.read_bytes().splitlines() if line]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(
                f"Cannot read the release log {self.path}: {error.strerror}."
            ) from None
        damaged = 0
        for line in set(lines) - self._seen.keys():
            entry = _parsed(line)
            damaged += entry is None
            self._seen[line] = entry if entry and self._is_of_these(entry) else None
        if damaged:
            warn(
                DisclosureWarning,
                f"{damaged} line(s) of {self.path} are damaged, so those releases are not counted.",
            )
        return [entry for line in lines if (entry := self._seen[line])]

    def _is_of_these(self, entry: Entry) -> bool:
        """A few rows are too few to recognise, so under one site's name they count as the same."""
        few = max(self._rows, entry.rows) < _FEWEST_TO_RECOGNISE and entry.site == self._site
        return few or mostly_the_same(self._sketch, entry.sketch)

    def used(self, setting: str) -> set[str]:
        """The different releases that count against one of the policy's caps."""
        return {entry.sha256 for entry in self.earlier() if _CAPS.get(entry.kind) == setting}

    def write(self, content: bytes, path: FilePath, **facts: Any) -> None:
        """Log a message and write its file: both, or neither."""
        with (
            all_or_nothing([path]),
            self.releasing(codec.kind_of(content), content, str(path), **facts),
        ):
            write_atomic(path, content)

    def record(self, content: bytes, to: str, kind: str | None = None, **facts: Any) -> None:
        """Log `content` before it is sent `to` someone. `kind` names what is not a message."""
        with self.releasing(kind or codec.kind_of(content), content, to, **facts):
            pass

    @contextmanager
    def releasing(
        self, kind: str, content: bytes, to: str, *, exact: str = "", **facts: Any
    ) -> Iterator[None]:
        """Check and append under one lock. A failure or an interrupt takes the entry back."""
        entry = Entry(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            site=self._site,
            study=self._study,
            kind=kind,
            to=to.encode(errors="replace").decode(),  # a file's name need not be valid text
            rows=self._rows,
            bytes=len(content),
            sha256=hashlib.sha256(content).hexdigest(),
            software=__version__,
            sketch=self._sketch if kind in _CAPS else {},
            exact=exact,
            **facts,
        )
        with self._locked():
            self._admit(entry)
            start = self.path.stat().st_size if self.path.exists() else 0
            try:
                self._append(msgspec.json.encode(entry))
                yield
            except BaseException:
                if self.path.exists():
                    os.truncate(self.path, start)
                raise

    def _admit(self, entry: Entry) -> None:
        if (setting := _CAPS.get(entry.kind)) is None:
            return
        used, most = self.used(setting), getattr(self._policy, setting)
        if entry.sha256 in used:
            return
        own = [one for one in self.earlier() if one.site == entry.site]
        if entry.request and any(one.request == entry.request for one in own):
            raise PolicyError(
                f"Site {self._site!r} has answered this request otherwise before, and two answers "
                "could be subtracted. Send the earlier answer, or ask for a new request."
            )
        tables = {one.exact for one in self.earlier()} - {"", entry.exact}
        if tables and entry.exact not in ("", "figures"):
            raise PolicyError(
                f"Site {self._site!r} has just given other exact figures of these people. Answer "
                "again."
            )
        if len(used) >= most:
            raise PolicyError(
                f"The log of site {self._site!r} shows {len(used)} different releases about mostly "
                f"these people, and its policy allows {most} ({setting}), since their noise "
                "could be averaged away. Nothing was released. The steward may raise that setting."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{os.path.realpath(self.path)}.lock", timeout=_WAIT_SECONDS):
                yield
        except OSError as error:
            cause = "another process holds it" if isinstance(error, Timeout) else error.strerror
            raise InputError(
                f"Cannot write the release log {self.path}: {cause}. Nothing was released. Name "
                "another with --log or FEDQUANTILE_HOME."
            ) from None

    def _append(self, line: bytes) -> None:
        with open(self.path, "a+b", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
            # A killed process may have left its line unfinished.
            file.seek(max(file.tell() - 1, 0))
            file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + line + b"\n")


def _parsed(line: bytes) -> Entry | None:
    try:
        return msgspec.json.decode(line, type=Entry)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
