"""Files that store their cells' types: Excel, SAS, Stata, SPSS and Parquet."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from fedquantile.errors import FedQuantileError, InputError, MissingExtraError, quoted
from fedquantile.notes import option, remark
from fedquantile.study.limits import require_few_columns, require_honest_packing
from fedquantile.study.names import MissingCode, level_text
from fedquantile.tables.readers.cells import (
    END,
    Cells,
    Declared,
    Progress,
    RawTable,
    ReadOptions,
    Record,
    widened,
)
from fedquantile.tables.readers.text import (
    HEAD_ROWS,
    HeadedRecords,
    find_header,
    text_encoding,
    trimmed_width,
)

# How each kind of file starts, the program that writes it, and pyreadstat's function for it.
_KINDS = (
    (rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01", "Stata", "read_dta"),
    (rb"\$FL[23]@", "SPSS", "read_sav"),
    (rb"(?s).{40}ASCII SPSS PORT FILE", "portable SPSS", "read_por"),
    (rb"\x00{12}\xc2\xea\x81\x60", "SAS", "read_sas7bdat"),
    (rb"HEADER RECORD\*{7}LIB", "SAS", "read_xport"),
)
# The formats of times, their unit in seconds, and their origin. A duration has none.
_TIMES = {
    "Stata": (
        (r"%-?T?D.*", 86400, "1960-01-01"),
        (r"%-?TC_?HH:MM.*", 0.001, None),
        (r"%-?TC.*", 0.001, "1960-01-01"),
    ),
    "SPSS": (
        (r"[AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR", 1, "1582-10-14"),
        (r"[DM]?TIME", 1, None),
    ),
    "SAS": (
        (r"(NL)?DATE|(WEEK|WORD)DAT[EX]|MONYY|(IS|E|B)8601DA", 86400, "1960-01-01"),
        (r"(MMDDYY|DDMMYY|YYMMDD)[BCDNPS]?", 86400, "1960-01-01"),
        (r"DATETIME|(DATE|MDY)AMPM|DTDATE|NLDATM|(IS|E|B)8601D[TN]", 1, "1960-01-01"),
        (r"TIME(AMPM)?|HHMM|MMSS|TOD|(IS|E|B)8601TM", 1, None),
    ),
}
_MOST_CODES = 10  # of a declared range of missing values, which the draft lists one by one
_RECORD = 80  # bytes; a SAS transport file is padded to a whole number of them
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


def program_of(start: bytes) -> tuple[str, str] | None:
    """The program and the reading function of a file that starts so, if it is of these kinds."""
    return next(((name, read) for sign, name, read in _KINDS if re.match(sign, start)), None)


def statistical_table(
    file: IO[bytes], size: int, source: str, kind: tuple[str, str], options: ReadOptions
) -> RawTable:
    """The whole file. Its rows are numbered from 1 in place of lines."""
    try:
        import pyreadstat
    except ImportError:
        raise MissingExtraError.naming("readstat", f"Reading {source}") from None
    (program, function), content, culprit = kind, file.read(), source
    # Python's dates end in 9999, and its times at 24 hours.
    read = partial(getattr(pyreadstat, function), disable_datetime_conversion=True)
    if function == "read_sav":  # other programs' kinds of missing value are not ordinary numbers
        read = partial(read, user_missing=True)
    try:
        if function == "read_xport":
            _require_one_data_set(content, source)
            read = partial(read, encoding=options.encoding or _encoding(read, content, source))
        elif options.encoding:
            read = partial(read, encoding=options.encoding)
        _, about = read(io.BytesIO(content), metadataonly=True)
        require_few_columns(about.number_columns, source)
        require_honest_packing((about.number_rows or 0) * about.number_columns, size, source)
        frame, about = read(io.BytesIO(content))
        if len(frame) < (about.number_rows or 0) or _is_cut_off(content, function, read, about):
            raise InputError(f"{source} is a cut-off {program} file. Copy it again.")
        labels = about.variable_value_labels
        if program == "SAS" and about.variable_to_label and (catalog := _catalog(Path(source))):
            culprit = f"{catalog}, which holds the value labels of {source},"
            formats = pyreadstat.read_sas7bcat(catalog, encoding=options.encoding)[1].value_labels
            named = {_format_name(name): texts for name, texts in formats.items()}
            labels = {n: named.get(_format_name(f), {}) for n, f in about.variable_to_label.items()}
            remark(f"The value labels of {source} are taken from {catalog}.")
    except InputError:
        raise
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError):
        raise InputError(
            f"{culprit} is a damaged {program} file, or its text is in another encoding than it "
            "was read in. Copy it "
            f"again{'' if function == 'read_por' else ', or give ' + option('encoding')}."
        ) from None
    names = tuple(frame.columns) if len(frame) else ()
    columns = tuple(_cells(frame[name], program, about, labels.get(name, {})) for name in names)
    return RawTable(source, tuple(frame.columns), columns, np.arange(1, len(frame) + 1), options)


def _require_one_data_set(content: bytes, source: str) -> None:
    """pyreadstat would take a second data set's bytes for rows of the first."""
    if (count := content.count(b"HEADER RECORD*******MEMB")) > 1:
        raise InputError(f"{source} holds {count} data sets. Export the one that you need alone.")


def _encoding(read: Callable[..., Any], content: bytes, source: str) -> str:
    """A transport file states no encoding. Read as Latin-1, its texts keep their bytes."""
    frame, about = read(io.BytesIO(content), encoding="latin1")
    texts = [text for _, cells in frame.select_dtypes(exclude="number").items() for text in cells]
    distinct = dict.fromkeys(map(str, [*frame, *about.column_labels, *texts]))
    return text_encoding("\n".join(distinct).encode("latin1"), source)


def _is_cut_off(content: bytes, function: str, read: Callable[..., Any], about: Any) -> bool:
    """The cuts that pyreadstat passes over: in a transport file's rows, and Stata's labels."""
    if function == "read_xport":
        start = content.index(b"HEADER RECORD*******OBS") + _RECORD
        rows, rest = divmod(len(content) - start, sum(about.variable_storage_width.values()) or 1)
        stated = content[start - 32 : start - 17].strip()  # version 5 states no number of rows
        part_of_row = rest > _RECORD or content[len(content) - rest :].strip(b" \0")
        return bool(
            len(content) % _RECORD or part_of_row or (stated.isdigit() and rows < int(stated))
        )
    if content.startswith(b"<stata_dta>"):
        return b"</stata_dta>" not in content[-_RECORD:]
    if function == "read_dta" and set(about.variable_to_label.values()) - set(about.value_labels):
        # Older files have no closing mark, and may name labels that were never defined. Only
        # labels that were cut short appear once the file is made longer.
        _, longer = read(io.BytesIO(content + bytes(2**20)), metadataonly=True)
        return len(longer.value_labels) > len(about.value_labels)
    return False


def _catalog(path: Path) -> Path | None:
    """SAS keeps value labels in a file of their own."""
    beside = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    return next((catalog for catalog in beside if catalog.is_file()), None)


def _format_name(written: str | None) -> str:
    """Without its width and decimals: `$A6.` is `$A`."""
    return (written or "").rstrip("0123456789.").upper()


def _cells(series: pd.Series, program: str, about: Any, labels: dict[Any, str]) -> Cells:
    name = series.name
    codes: list[MissingCode] = []
    for ends in about.missing_ranges.get(name, ()):
        low, high = ends["lo"], ends["hi"]
        missing = series.between(low, high)
        codes += [low] if low == high else sorted(series[missing].unique())[:_MOST_CODES]
        series = series.mask(missing)
    declared = Declared(
        about.column_names_to_labels.get(name) or "",
        {level_text(value): level_text(label) for value, label in labels.items()},
        tuple(codes),
    )
    if (stored := about.readstat_variable_types[name]) == "string":
        texts = ("" if pd.isna(value) else str(value).replace(END, " ") for value in series)
        return Cells((END.join(texts),), declared=declared)
    numbers = widened(series.to_numpy(np.float32 if stored == "float" else float, na_value=np.nan))
    shown = _format_name(about.original_variable_types[name])
    for pattern, seconds, origin in _TIMES[program.removeprefix("portable ")]:
        if re.fullmatch(pattern, shown):
            if origin is not None:
                return Cells((_dates(numbers * seconds, origin),), declared=declared)
            numbers = numbers * seconds
            declared = declared._replace(label=f"{declared.label or name} (seconds)")
            break
    return Cells((END * (len(series) - 1),), numbers, declared)


def _dates(seconds: np.ndarray, origin: str) -> str:
    """One block of cells such as `2024-01-31` and `2024-01-31 08:30`."""
    since = np.rint(1000 * seconds.clip(-1e15, 1e15)).astype("timedelta64[ms]")
    texts = np.datetime_as_string(np.datetime64(origin) + since, "auto")
    return END.join(texts).replace("NaT", "").replace("T", " ")


def parquet_table(
    file: IO[bytes], size: int, source: str, options: ReadOptions, progress: Progress
) -> RawTable:
    """The whole file. Its rows are numbered from 1 in place of lines."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError.naming("parquet", f"Reading {source}") from None
    blocks, n_rows = [], 0
    try:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        names = parquet.schema_arrow.names
        require_few_columns(len(names), source)
        require_honest_packing(parquet.metadata.num_rows * len(names), size, source)
        kept = [j for j, name in enumerate(names) if not name.startswith("__index_level_")]
        for batch in parquet.iter_batches(batch_size=8192, use_threads=False):
            if batch.num_rows:
                blocks.append([_arrow_cells(batch.column(j)) for j in kept])
                n_rows += batch.num_rows
                progress(f"Reading {source}", n_rows / max(parquet.metadata.num_rows, n_rows))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError):
        raise InputError(f"{source} is a damaged Parquet file. Copy or save it again.") from None
    columns = tuple(Cells.joined(column) for column in zip(*blocks, strict=True))
    header = tuple(names[j] for j in kept)
    return RawTable(source, header, columns, np.arange(1, n_rows + 1), options)


def _arrow_cells(values: Any) -> Cells:
    from pyarrow import types

    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if types.is_decimal(values.type):
        return Cells.of(["" if value is None else float(value) for value in values.to_pylist()])
    if types.is_floating(values.type) or types.is_integer(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        # More digits than a float has make a whole number a code.
        if types.is_floating(values.type) or not (np.abs(numbers.astype(float)) >= 2**53).any():
            return Cells((END * (len(numbers) - 1),), widened(numbers))
    return Cells.of(["" if v is None else str(v).replace(END, " ") for v in _as_python(values)])


def _as_python(values: Any) -> list[Any]:
    import pyarrow

    try:
        cells: list[Any] = values.to_pylist()
    except (OverflowError, ValueError):
        # Python has no date for 9999-12-31 in a later time zone, or for what lies beyond.
        zoned = pyarrow.types.is_timestamp(values.type)
        plain = values.cast(pyarrow.timestamp(values.type.unit)) if zoned else values
        return list(plain.cast(pyarrow.string()).to_pylist())
    return [c.decode(errors="backslashreplace") if isinstance(c, bytes) else c for c in cells]


def excel_rows(file: IO[bytes], source: str, keys: Set[str], options: ReadOptions) -> HeadedRecords:
    """The rows of the named sheet, or of the only one that has the known column names."""
    sheets = {sheet.title: sheet for sheet in _workbook(file, source, computed=False).worksheets}
    names = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    if options.sheet is not None:
        names = [name for name in sheets if name.casefold() == options.sheet.casefold()]
        if not names:
            raise InputError(f"{source} has no sheet {options.sheet!r}, only {quoted(sheets)}.")
    found = {}
    for name in names:
        records = _filled_down(_records(file, source, sheets[name]), _merges(sheets[name], source))
        head = list(islice(records, HEAD_ROWS + (options.header_line or 0)))
        width = max((len(cells) for _, cells in head), default=0)
        if header := find_header(list(_padded(iter(head), width)), keys, options.header_line):
            rest = _padded(chain(head[header.line :], records), width)
            # A sheet of notes may name a column too, but not in its first full row.
            plain = find_header(head, set(), None)
            on_top = plain is not None and plain.line >= header.line
            merit = header.matched, header.below > 0, on_top
            found[name] = merit, HeadedRecords(header, rest, options)
    best = [name for name in found if found[name][0] == max(m for m, _ in found.values())]
    if len(best) > 1:
        raise InputError(
            f"{source} has tables on sheets {quoted(best)}. Choose one with {option('sheet')}."
        )
    return found[best[0]][1] if best else HeadedRecords(None, iter(()), options)


def _merges(sheet: Any, source: str) -> dict[int, list[tuple[int, int]]]:
    """By the first line of cells merged downwards: their position in the row, and last line."""
    from openpyxl.utils import column_index_from_string

    merges: dict[int, list[tuple[int, int]]] = {}
    # openpyxl reports merges only when it holds a whole sheet in memory.
    with _parsing(source), sheet._get_source() as xml:
        tail = b""
        while block := xml.read(2**20):
            text, _, tail = (tail + block).rpartition(b">")
            for letters, first, last in _MERGED.findall(text):
                place = column_index_from_string(letters.decode()) - 1, int(last)
                merges.setdefault(int(first), []).append(place)
    return merges


def _filled_down(
    records: Iterator[Record], merges: dict[int, list[tuple[int, int]]]
) -> Iterator[Record]:
    """A merged cell stands for every row that it spans, but is stored in the first alone."""
    spanning: dict[int, tuple[int, Any]] = {}
    for line, cells in records:
        for position, (last, value) in spanning.items():
            if line <= last and cells:
                cells += [""] * (position + 1 - len(cells))
                cells[position] = value
        spanning |= {j: (last, cells[j]) for j, last in merges.get(line, ()) if j < len(cells)}
        yield line, cells


def _padded(records: Iterator[Record], width: int) -> Iterator[Record]:
    return ((line, cells + [""] * (width - len(cells))) for line, cells in records)


@contextmanager
def _parsing(source: str) -> Iterator[None]:
    """openpyxl warns of styles that it lacks, and raises almost anything at a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (FedQuantileError, MemoryError):
        raise
    except Exception:
        raise InputError(
            f"{source} is damaged, or is an archive that is not an .xlsx workbook. "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from None


def _workbook(file: IO[bytes], source: str, *, computed: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError.naming("excel", f"Reading {source}") from None
    with _parsing(source):
        parts = zipfile.ZipFile(file).infolist()
        sizes = sum(p.file_size for p in parts), sum(p.compress_size for p in parts)
        require_honest_packing(*sizes, source)
        return openpyxl.load_workbook(file, read_only=True, data_only=computed)


def _sheet_rows(sheet: Any, source: str) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs record a smaller size than the sheet has
    rows = enumerate(sheet.iter_rows(min_row=1, min_col=1), start=1)
    while True:
        with _parsing(source):
            batch = list(islice(rows, 256))
        if not batch:
            return
        yield from batch


def _records(file: IO[bytes], source: str, sheet: Any) -> Iterator[Record]:
    results = None
    for line, row in _sheet_rows(sheet, source):
        if any(cell.data_type == "f" for cell in row):
            results = results or _sheet_rows(
                _workbook(file, source, computed=True)[sheet.title], source
            )
            computed = next(cells for number, cells in results if number == line)
            # A formula that was never computed stays as it is, and so is not taken for empty.
            row = [
                typed if result.value is None and result.data_type == "n" else result
                for typed, result in zip(row, computed, strict=True)
            ]
        with _parsing(source):
            cells = [_value(cell) for cell in row]
        yield line, cells[: trimmed_width(cells)]


def _value(cell: Any) -> str | float:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int):
        padded = re.fullmatch("0+", cell.number_format or "")
        text = str(value).zfill(len(padded[0]) if padded else 0)
        # Leading zeros, or more digits than a float has, make it a code.
        return float(value) if text == str(value) and abs(value) < 2**53 else text
    if isinstance(value, float):
        return value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).replace(END, " ")
