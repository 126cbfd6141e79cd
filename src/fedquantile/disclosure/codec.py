"""Messages to readable JSON and back. Whatever is decoded is untrusted."""

import hashlib
import math
import re
from functools import cache
from typing import Any, TypeVar, get_args, get_origin

import msgspec
import numpy as np

from fedquantile._version import __version__
from fedquantile.disclosure.message import InvalidMessage, Message
from fedquantile.errors import SummaryError
from fedquantile.files import FilePath, read_bytes, write_atomic
from fedquantile.legacy import files as legacy

M = TypeVar("M", bound=Message)

FORMAT_VERSION = 3
MAX_BYTES = 256 * 2**20
MAX_SUMMARY_BYTES = 64 * 2**20
MAX_DEPTH = 24

PREFIX = "fedquantile."
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_LONG_WHOLE = re.compile(rb"([\[,:])(-?\d{17,300})(?=[\],}])")
_OUTLINE = bytes.maketrans(b"[:-123456789", b",,,000000000")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_CELL_TYPES: dict[str, set[type]] = {"f": {float, int}, "i": {int}, "b": {bool}}
INFINITIES = {"inf": np.inf, "-inf": -np.inf}


class FileHeader(msgspec.Struct):
    """What any release can read of any file, so as to say why it refuses the rest."""

    format: str
    format_version: int
    software: str = ""


class _Envelope(FileHeader, kw_only=True, forbid_unknown_fields=True):
    checksum: str
    body: dict[str, Any]


def encode(message: Message) -> bytes:
    """The message in its envelope, with one array or value to a line."""
    body = to_body(message)
    envelope = {
        "format": PREFIX + message.KIND,
        "format_version": FORMAT_VERSION,
        "software": __version__,
        "checksum": checksum(body),
        "body": body,
    }
    return _lines(envelope, b"\n") + b"\n"


def decode(data: bytes, cls: type[M], *, source: str = "the message") -> M:
    """The message that `data` holds, or a `SummaryError` that names `source` and the cause."""
    kind = kind_of(data, source=source)
    if kind != cls.KIND:
        raise SummaryError(f"{source} holds a {kind!r}, where a {cls.KIND!r} is needed.")
    try:
        envelope = msgspec.json.decode(_without_mark(data), type=_Envelope)
        body, old = envelope.body, envelope.format_version < FORMAT_VERSION
        if old:
            intact = legacy.is_intact(body, envelope.checksum, _without_mark(data))
        else:
            intact = checksum(body) == envelope.checksum
        if not intact:
            raise SummaryError(
                f"{source} does not match its checksum: it was edited or damaged. "
                "Ask for the file as it was written."
            )
        if old:
            body = legacy.current_body(envelope.format.removeprefix(PREFIX), body)
        with np.errstate(all="ignore"):
            message = msgspec.convert(body, cls, dec_hook=_to_array)
    except (msgspec.DecodeError, ValueError, OverflowError, LookupError, TypeError) as error:
        if type(error) is SummaryError:
            raise
        raise SummaryError(
            f"{source} is not a valid {kind}: {ascii(str(error))[1:-1][:300]}. "
            "Ask for it to be written again."
        ) from None
    if hasattr(message, "__dict__"):
        # Later formats add fields, so an older file's checksum cannot be computed again.
        vars(message)["checksum"] = envelope.checksum
    return message


def header_of(data: bytes, *, source: str = "the message") -> FileHeader:
    """Check the limits and the format version, and return the envelope's header."""
    if len(data) > MAX_BYTES:
        raise SummaryError(f"{source} is over the limit of {MAX_BYTES:,} bytes.")
    if _depth(data) > MAX_DEPTH:
        raise SummaryError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels.")
    foreign = SummaryError(f"{source} is not a file that fedquantile wrote. Check the path.")
    try:
        header = msgspec.json.decode(_without_mark(data), type=FileHeader)
    except (msgspec.DecodeError, UnicodeDecodeError):
        if PREFIX.encode() not in data[:200] and data.strip():
            raise foreign from None
        raise SummaryError(f"{source} is cut off or damaged. Ask for it again.") from None
    if not header.format.startswith(PREFIX) or header.format_version < 1:
        raise foreign
    if header.format_version > FORMAT_VERSION:
        raise SummaryError(
            f"{source} has format version {header.format_version}, newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade fedquantile."
        )
    if header.format == PREFIX + "summary" and len(data) > MAX_SUMMARY_BYTES:
        raise SummaryError(f"{source} is over a summary's limit of {MAX_SUMMARY_BYTES:,} bytes.")
    return header


def kind_of(data: bytes, *, source: str = "the message") -> str:
    """The `KIND` of the message that `data` holds."""
    return legacy.current_kind(header_of(data, source=source).format.removeprefix(PREFIX))


def save(message: Message, path: FilePath, *, private: bool = False) -> None:
    """Write the message, unless its file could not be opened again."""
    data = encode(message)
    decode(data, type(message), source=f"What would be written to {path}")
    # A message that a site has just made is written through that site's log.
    if release := getattr(message, "__dict__", {}).get("release"):
        release(data, path)
    else:
        write_atomic(path, data, private=private)


def load(path: FilePath, cls: type[M]) -> M:
    return decode(read_bytes(path, MAX_BYTES), cls, source=str(path))


def through_bytes(message: M) -> M:
    """The message as its receiver would have it."""
    return decode(encode(message), type(message))


def to_body(message: Message) -> Any:
    """The message as plain dictionaries and lists."""
    return _as_json_has_it(msgspec.to_builtins(message, enc_hook=_to_plain))


def checksum(body: Any) -> str:
    """SHA-256 of the body as compact JSON with sorted keys, and with 1.0 written as 1.

    So it survives the layout and the spelling of numbers that another JSON tool would give it.
    """
    text = msgspec.json.encode(body, order="sorted")
    if b"," + b"0" * 17 in text.translate(_OUTLINE):  # rare, and the pattern is slow
        text = _LONG_WHOLE.sub(lambda found: found[1] + msgspec.json.encode(float(found[2])), text)
    for end in b",]}":
        text = text.replace(b".0%c" % end, b"%c" % end)
    return hashlib.sha256(text).hexdigest()


def digest(message: Message) -> str:
    """The checksum that the message's file carries."""
    return getattr(message, "__dict__", {}).get("checksum") or checksum(to_body(message))


def _to_plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"A message cannot hold a {type(value).__name__}")
    if value.dtype.kind == "f":
        value = np.add(value, 0.0)  # some JSON tools drop the sign of a zero
        if value.ndim and np.count_nonzero(infinite := np.isinf(value)):  # JSON has no infinity
            return np.where(infinite, value.astype(str), value.astype(object)).tolist()
    return value.tolist()


def _as_json_has_it(value: Any) -> Any:
    """With null for a lone number that is not finite. Arrays, which are lists, have none."""
    if isinstance(value, dict):
        return {key: _as_json_has_it(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_json_has_it, value))
    if isinstance(value, float):
        return value + 0.0 if math.isfinite(value) else None
    return value


@cache
def _dtype_of(annotation: Any) -> np.dtype | None:
    is_array = get_origin(annotation) is np.ndarray
    return np.dtype(get_args(get_args(annotation)[1])[0]) if is_array else None


def _to_array(annotation: Any, value: Any) -> Any:
    if (dtype := _dtype_of(annotation)) is None or not isinstance(value, list):
        raise InvalidMessage("expected an array")
    # Objects first: NumPy would otherwise widen every cell to the longest stray text.
    cells = np.array(value, dtype=object)
    found = set(map(type, cells.flat))
    if dtype.kind == "f" and str in found:
        cells.flat[:] = [INFINITIES.get(c, c) if isinstance(c, str) else c for c in cells.flat]
        found = set(map(type, cells.flat))
    if not found <= _CELL_TYPES[dtype.kind]:
        raise InvalidMessage(f"expected a rectangular array of {dtype.name}")
    return cells.astype(dtype)


def _lines(value: Any, newline: bytes) -> bytes:
    inner = newline + b"  "
    if isinstance(value, dict) and value:
        rows = [msgspec.json.encode(k) + b": " + _lines(v, inner) for k, v in value.items()]
        return b"{" + inner + (b"," + inner).join(rows) + newline + b"}"
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        rows = [_lines(item, inner) for item in value]
        return b"[" + inner + (b"," + inner).join(rows) + newline + b"]"
    return msgspec.json.encode(value)


def _without_mark(data: bytes) -> bytes:
    return data.removeprefix(b"\xef\xbb\xbf")


def _depth(data: bytes) -> int:
    brackets = np.frombuffer(_STRINGS.sub(b"", data).translate(None, _NOT_BRACKETS), np.uint8)
    depth = 0
    for start in range(0, len(brackets), 2**20):
        # In ASCII, bit 1 is set in the opening brackets and clear in the closing ones.
        running = depth + np.cumsum((brackets[start : start + 2**20] & 2).astype(np.int64) - 1)
        if running.max() > MAX_DEPTH:
            return int(running.max())
        depth = int(running[-1])
    return depth
