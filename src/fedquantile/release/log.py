"""A site's own record of what it released. It stays at the site.

Two releases on almost the same rows can be subtracted to reveal the rows between them. So each
entry keeps a sketch, a coarse histogram of every column's hashed values, to compare with later.
"""

import hashlib
import json
import os
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fedquantile._version import __version__
from fedquantile.data.names import column_key
from fedquantile.errors import DisclosureWarning, InputError
from fedquantile.notes import warn
from fedquantile.release.screen import ScreenedRows

NEAR_ROWS = 10  # releases that differ by fewer rows, or than the policy's cell, are too near
_BUCKET_BITS = 7
_MIXERS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9))


def default_path() -> Path:
    """`releases.jsonl` in $FEDQUANTILE_HOME, which is `~/.fedquantile` unless set."""
    return (
        Path(os.environ.get("FEDQUANTILE_HOME") or Path.home() / ".fedquantile") / "releases.jsonl"
    )


class ReleaseLog:
    """The log at `path`, for releases that rest on `data`. Call `check`, `record`, then release."""

    def __init__(self, data: ScreenedRows, path: Path) -> None:
        self.path = path
        self._data = data
        self._sketch = _sketch(data)
        self._sketched = False

    def check(self) -> None:
        """Warn if an earlier release rests on nearly, but not exactly, these rows."""
        near = max(NEAR_ROWS, self._data.policy.min_cell)
        for entry in reversed(self._entries()):
            differing = _differing_rows(self._sketch, entry["sketch"])
            if 0 < differing < near:
                warn(
                    DisclosureWarning,
                    f"Site {self._data.site!r}: this release is nearly identical to an earlier one "
                    f"({entry['to']!r}, {entry['time']}); about {differing} row(s) differ. Whoever "
                    "has both can work those rows out. Send only one, or wait for more rows.",
                )
                return

    def record(self, kind: str, content: bytes, to: str, *, sketch: bool = True) -> None:
        """Append a release. Only the first that asks for it keeps the rows' `sketch`."""
        sketch, self._sketched = sketch and not self._sketched, sketch or self._sketched
        data = self._data
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "site": data.site,
            "study": data.study.fingerprint if data.study else None,
            "kind": kind,
            "to": to,
            "rows": data.counts.used,
            "bytes": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
            "software": __version__,
            "sketch": self._sketch if sketch else {},
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "a+b", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                # An interrupted append may have left its line unfinished.
                file.seek(max(file.tell() - 1, 0))
                start = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(start + json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            raise InputError(
                f"Cannot write the release log {self.path}: {error.strerror}. Nothing was "
                "released. Name another with --log or FEDQUANTILE_HOME."
            ) from None

    def _entries(self) -> list[dict[str, Any]]:
        try:
            lines = self.path.read_bytes().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(
                f"Cannot read the release log {self.path}: {error.strerror}."
            ) from None
        entries = [entry for line in lines if (entry := _parsed(line)) is not None]
        if damaged := sum(map(bool, lines)) - len(entries):
            text = (
                f"{damaged} line(s) of {self.path} are damaged, so those releases are not compared."
            )
            warn(DisclosureWarning, text)
        return entries


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        sketch = {
            name: np.array(counts, dtype=np.int64).reshape(2**_BUCKET_BITS)
            for name, counts in entry["sketch"].items()
        }
        return {"time": str(entry["time"]), "to": str(entry["to"]), "sketch": sketch}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def _sketch(data: ScreenedRows) -> dict[str, list[int]]:
    table = data.table
    sketch = {
        column_key(column.name): _histogram(values, column.levels)
        for column, values in zip(table.columns, table.values, strict=True)
    }
    outcome = column_key(data.study.outcome) if data.study else ""
    return {**sketch, outcome: _histogram(data.y, data.classes)}


def _histogram(values: Any, levels: tuple[str, ...]) -> list[int]:
    if levels:
        bits = np.array([zlib.crc32(level.encode()) for level in levels], np.uint64)[values]
    else:
        # Single precision, so that the same table exported again hashes the same.
        with np.errstate(over="ignore"):
            bits = (values + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)
    bits = bits * _MIXERS[0]
    bits = (bits ^ (bits >> np.uint64(31))) * _MIXERS[1]
    buckets = (bits >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)
    counts: list[int] = np.bincount(buckets, minlength=2**_BUCKET_BITS).tolist()
    return counts


def _differing_rows(one: dict[str, Any], other: dict[str, Any]) -> int:
    """A lower bound on the rows added, removed or edited, from the columns that both have."""
    changes = [np.subtract(one[name], other[name]) for name in one.keys() & other.keys()]
    return max((int(max(c[c > 0].sum(), -c[c < 0].sum())) for c in changes), default=0)
