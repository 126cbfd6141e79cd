"""A site's own record of what it released. It stays at the site."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec
from filelock import FileLock, Timeout
from msgspec import Meta

from fedquantile._version import __version__
from fedquantile.disclosure.overlap import fewest_differing
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.sketch import (
    BUCKETS,
    differing,
    imputation_sketches,
    imputed_otherwise,
    models_differing,
    sketches,
)
from fedquantile.errors import DisclosureWarning, InputError, PolicyError
from fedquantile.notes import warn

_WAIT_SECONDS = 120

_Count: TypeAlias = Annotated[int, Meta(ge=0, le=10**12)]
_Histogram: TypeAlias = Annotated[list[_Count], Meta(min_length=BUCKETS, max_length=BUCKETS)]


class _Entry(msgspec.Struct, omit_defaults=True):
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
    people_sketch: dict[str, _Histogram] = {}
    imputation_sketch: dict[str, _Histogram] = {}
    model_sketches: list[_Histogram] = []
    count: _Count = 1  # against a cap on answers


def default_path() -> Path:
    """`releases.jsonl` in $FEDQUANTILE_HOME, which is `~/.fedquantile` unless set."""
    return (
        Path(os.environ.get("FEDQUANTILE_HOME") or Path.home() / ".fedquantile") / "releases.jsonl"
    )


class ReleaseLog:
    """The log at `path`, for releases that rest on `data`, and on any `model_sketches`."""

    def __init__(self, data: ScreenedRows, path: Path, models: list[list[int]]) -> None:
        self._models = models
        self.path = path
        self._data = data
        self._study = data.study.fingerprint if data.study else None
        self._by_row, self._by_person = sketches(data)
        self._imputed = imputation_sketches(data)
        self._sketched = self._warned = False
        self._seen: dict[bytes, _Entry | None] = {}  # by line; None if it is damaged

    def check(self) -> None:
        """Warn, once, if a release in the log rests on nearly, but not exactly, these people."""
        near = fewest_differing(self._data.policy)
        for entry in reversed(self._new_entries()):
            same_site = entry.site == self._data.site
            found = {
                "row(s)": differing(self._by_row, entry.sketch, same_site=same_site),
                "person(s)": differing(self._by_person, entry.people_sketch, same_site=same_site),
                "person(s) in a model": models_differing(self._models, entry.model_sketches),
            }
            few = [f"{count} {word}" for word, count in found.items() if count and count < near]
            if few and not self._warned:
                self._warned = True
                warn(
                    DisclosureWarning,
                    f"Site {self._data.site!r}: this release is nearly identical to an earlier one "
                    f"({entry.to!r}, {entry.time}); about {few[0]} differ. Whoever has both can "
                    "work those out, even if the outcomes or columns differ. If both are needed, "
                    "make both from exactly the same rows; if the earlier one has left, use its "
                    f"rows again, or wait until {near} people differ.",
                )
            cells = imputed_otherwise(self._imputed, entry.imputation_sketch)
            if found["row(s)"] == 0 and cells and cells < near and not self._warned:
                self._warned = True
                warn(
                    DisclosureWarning,
                    f"Site {self._data.site!r}: an earlier release ({entry.to!r}, {entry.time}) "
                    f"has the same rows, but about {cells} cell(s) of a column were imputed "
                    "otherwise. Whoever has both can work out those rows' other columns. Put both "
                    "analyses in one study's models, so that one file serves them.",
                )

    def total(self, kind: str, *, but: str = "") -> int:
        """The summed counts of this site's releases of a kind for this study, but one SHA-256."""
        self.check()
        own = (self._data.site, self._study, kind)
        entries = filter(None, self._seen.values())
        counts = {e.sha256: e.count for e in entries if (e.site, e.study, e.kind) == own}
        return sum(count for sha256, count in counts.items() if sha256 != but)

    @contextmanager
    def releasing(
        self, kind: str, content: bytes, to: str, *, count: int = 1, most: int | None = None
    ) -> Iterator[None]:
        """Check and append under one lock. A failure or an interrupt takes the entry back."""
        sha256, site = hashlib.sha256(content).hexdigest(), self._data.site
        with self._locked():
            before = self.total(kind, but=sha256)
            if most is not None and before + count > most:
                raise PolicyError(
                    f"Site {site!r} has used {before} of the {most} answers that its policy allows "
                    f"in one study (max_answers), and this needs {count} more. Nothing was "
                    "released. The site may raise that setting."
                )
            sketch = not self._sketched and not kind.startswith("refusal")
            entry = _Entry(
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                site=site,
                study=self._study,
                kind=kind,
                # A file's name need not be valid text.
                to=to.encode(errors="replace").decode(),
                rows=len(self._data),
                bytes=len(content),
                sha256=sha256,
                software=__version__,
                sketch=dict(self._by_row) if sketch else {},
                people_sketch=dict(self._by_person) if sketch else {},
                imputation_sketch=dict(self._imputed) if sketch else {},
                model_sketches=self._models if sketch else [],
                count=count,
            )
            start = self.path.stat().st_size if self.path.exists() else 0
            try:
                self._append(msgspec.json.encode(entry))
                yield
            except BaseException:
                if self.path.exists():
                    os.truncate(self.path, start)
                raise
            self._sketched |= sketch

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

    def _new_entries(self) -> list[_Entry]:
        """Those that were not yet read."""
        try:
            lines = [line for line in self.path.read_bytes().splitlines() if line]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(
                f"Cannot read the release log {self.path}: {error.strerror}."
            ) from None
        # By content and not by position, since an entry may have been taken back.
        new = {line: _parsed(line) for line in lines if line not in self._seen}
        self._seen = {line: new.get(line) or self._seen.get(line) for line in lines}
        if damaged := sum(entry is None for entry in new.values()):
            text = (
                f"{damaged} line(s) of {self.path} are damaged, so those releases are not compared."
            )
            warn(DisclosureWarning, text)
        return [entry for entry in new.values() if entry is not None]


def _parsed(line: bytes) -> _Entry | None:
    try:
        return msgspec.json.decode(line, type=_Entry)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
