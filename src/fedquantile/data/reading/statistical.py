"""Columns of a SAS, Stata or SPSS file, with what the file declares of them."""

import re
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from fedquantile.data.limits import require_few_columns, require_honest_packing
from fedquantile.data.names import MissingCode, level_text
from fedquantile.data.reading.raw import END, Cells, Declared, RawTable, ReadOptions, widened
from fedquantile.errors import InputError, MissingExtraError
from fedquantile.notes import remark

# How each kind of file starts, the program that writes it, and pyreadstat's function for it.
_KINDS = (
    (rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01", "Stata", "read_dta"),
    (rb"\$FL[23]@", "SPSS", "read_sav"),
    (rb"\x00{12}\xc2\xea\x81\x60", "SAS", "read_sas7bdat"),
    (rb"HEADER RECORD\*{7}LIB", "SAS", "read_xport"),
)
_MOST_CODES = 10  # of a declared range of missing values, which the draft lists one by one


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
    program, read = kind[0], getattr(pyreadstat, kind[1])
    try:
        _, about = read(file, metadataonly=True, encoding=options.encoding)
        require_few_columns(about.number_columns, source)
        require_honest_packing((about.number_rows or 0) * about.number_columns, size, source)
        file.seek(0)
        # Stata's and SAS's own kinds of missing value come as NaN. SPSS's are ordinary numbers.
        codes = {"user_missing": True} if program == "SPSS" else {}
        frame, about = read(file, encoding=options.encoding, **codes)
        labels = about.variable_value_labels
        if program == "SAS" and (catalog := _catalog(Path(source))):
            remark(f"The value labels of {source} are taken from {catalog}.")
            formats = pyreadstat.read_sas7bcat(catalog, encoding=options.encoding)[1].value_labels
            labels = {name: formats.get(of, {}) for name, of in about.variable_to_label.items()}
    except InputError:
        raise
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError):
        raise InputError(
            f"{source} is a damaged {program} file, or its text is not in the encoding that it "
            "states. Copy it again, or give --encoding."
        ) from None
    if about.number_rows and len(frame) < about.number_rows:
        raise InputError(f"{source} is a cut-off {program} file. Copy it again.")
    names = tuple(frame.columns) if len(frame) else ()
    columns = tuple(_cells(frame[name], about, labels.get(name, {})) for name in names)
    return RawTable(source, tuple(frame.columns), columns, np.arange(1, len(frame) + 1), options)


def _catalog(path: Path) -> Path | None:
    """SAS keeps value labels in a file of their own."""
    beside = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    return next((catalog for catalog in beside if catalog.is_file()), None)


def _cells(series: pd.Series, about: Any, labels: dict[Any, str]) -> Cells:
    name = series.name
    codes: list[MissingCode] = []
    for ends in about.missing_ranges.get(name, ()):
        low, high = ends["lo"], ends["hi"]
        if not all(isinstance(end, float | str) for end in (low, high)):  # of dates
            series = series.mask(series.isin([low, high]))
            continue
        missing = series.between(low, high)
        codes += [low] if low == high else sorted(series[missing].unique())[:_MOST_CODES]
        series = series.mask(missing)
    declared = Declared(
        about.column_names_to_labels.get(name) or "",
        {level_text(value): level_text(label) for value, label in labels.items()},
        tuple(codes),
    )
    # Stata's whole numbers come as objects if any is missing.
    if pd.api.types.infer_dtype(series) in ("floating", "integer", "mixed-integer-float"):
        single = about.readstat_variable_types[name] == "float"
        numbers = series.to_numpy(np.float32 if single else float, na_value=np.nan)
        return Cells((END * (len(series) - 1),), widened(numbers), declared)
    texts = ("" if pd.isna(value) else str(value).replace(END, " ") for value in series)
    return Cells((END.join(texts),), declared=declared)
