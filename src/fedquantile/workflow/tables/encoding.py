"""Which encoding a text file has: its byte-order mark's, else UTF-8, else Windows-1252."""

import codecs
import re
from collections.abc import Iterator
from typing import IO

from fedquantile.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROLS = re.compile(rb"[\x01-\x08\x0e-\x19]")
# Western text has no long run of unusual letters, and no accented letter in UTF-8.
_NOT_WESTERN = re.compile(
    "(?![äöüßÄÖÜé–—…·\u00a0]{4})".encode("cp1252")
    + rb"[\x80-\xff]{4}|\xc3[\xa1-\xbf]|\xe2\x80[\x80-\xbf]"
)


def find_encoding(file: IO[bytes], source: str) -> str:
    """The encoding of `file`. Text that fits none of the usual ones is refused."""
    start = next(_blocks(file), b"")[:4096]
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if start[high::2].count(0) > len(start) / 4 + 2 * start[low::2].count(0):
            return encoding
    if len(_CONTROLS.findall(start)) > len(start) / 100:
        raise InputError(f"{source} is not a table of text. Save it as CSV, .xlsx or Parquet.")
    line = undecodable_line(file, "utf-8")
    if line is None:
        return "utf-8"
    if undecodable_line(file, "cp1252") or any(map(_is_foreign, _blocks(file))):
        raise InputError(
            f"{source}, line {line}: the text is neither UTF-8 nor Windows-1252 throughout. "
            "Save the file as UTF-8, or give --encoding (such as cp1251, gbk or shift_jis)."
        )
    return "cp1252"


def undecodable_line(file: IO[bytes], encoding: str) -> int | None:
    """The first line that is not in `encoding`."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(file):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None


def _is_foreign(block: bytes) -> bool:
    runs = re.findall(rb"[\x80-\xff]{2,}", block)
    return any(map(_NOT_WESTERN.search, set(runs)))


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(2**20), b"")
