"""A site's own file that maps its table to the study: other names, level codes and units."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from fedquantile.errors import InputError, naming, quoted
from fedquantile.files import FilePath
from fedquantile.study.limits import require_few_codes
from fedquantile.study.names import (
    MissingCode,
    column_key,
    is_code,
    level_text,
    match_spellings,
    named,
)
from fedquantile.study.study import Study
from fedquantile.study.toml import read_toml

T = TypeVar("T")


class ColumnSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where one of the study's columns is in the site's table, and how it is written there."""

    name: str | None = None
    levels: dict[str, str | int | float | bool] = {}  # the site's spelling, then the study's
    missing_codes: tuple[MissingCode, ...] = ()
    factor: float | None = None  # the study's value is factor × the site's + offset
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.factor == 0 or not math.isfinite((self.factor or 1) + self.offset):
            raise InputError("factor and offset must be finite, and factor not 0.")
        require_few_codes(len(self.missing_codes))

    @property
    def converts(self) -> bool:
        return self.factor is not None or self.offset != 0


class SiteMapping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`columns` are under the study's names. The `missing_codes` are for all columns."""

    columns: dict[str, ColumnSource] = {}
    missing_codes: tuple[MissingCode, ...] = ()

    def __post_init__(self) -> None:
        require_few_codes(len(self.missing_codes))
        if len(set(map(column_key, self.columns))) < len(self.columns):
            raise InputError("Two sections are for the same column. Keep one.")

    def source(self, name: str) -> ColumnSource:
        """How the study's column `name` is written at the site."""
        own = (s for n, s in self.columns.items() if column_key(n) == column_key(name))
        return next(own, ColumnSource())

    def site_name(self, name: str) -> str:
        return self.source(name).name or name

    def layout(self, header: Sequence[str]) -> list[tuple[str, int]]:
        """The mapped table's names, each with its column's position in `header`."""
        found = [(name, j) for name in self.columns for j in named(header, self.site_name(name))]
        taken, keys = {j for _, j in found}, set(map(column_key, self.columns))
        # A column that has a mapped name but is not its source must not pass for it.
        kept = [
            (n, j) for j, n in enumerate(header) if j not in taken and column_key(n) not in keys
        ]
        return sorted(found + kept, key=lambda pair: pair[1])

    def respelt(self, name: str, texts: Sequence[str], labels: Mapping[str, str]) -> list[str]:
        """Cells' texts as the study spells them. A code that the column calls missing is empty.

        The site's spelling may be a value, or the file's label for it.
        """
        source = self.source(name)
        spellings = list(map(level_text, source.levels.values()))
        own = list(map(_cell_key, source.levels))
        labelled = [labels.get(text, text) if source.levels else text for text in texts]
        ways = [match_spellings(list(map(_cell_key, cells)), own) for cells in (texts, labelled)]
        # Where labels are numbers too, one may equal another's value. The better match decides.
        ways.sort(key=lambda found: found.count(-1))
        spelt = []
        for text, label, *found in zip(texts, labelled, *ways, strict=True):
            unlisted = "" if is_code(text, source.missing_codes) else label
            spelt.append(next((spellings[j] for j in found if j >= 0), unlisted))
        return spelt

    def check(
        self, study: Study, predictions: str | None, present: Iterable[str] | None = None
    ) -> None:
        """Refuse a mapping that does not fit the study, or the mapped table's `present` names."""
        columns = {column_key(c.name): c for c in (study.outcome_column, *study.columns)}
        keys = set(map(column_key, self.columns if present is None else present))
        own = set(map(column_key, study.names))
        for name, source in self.columns.items():
            key = column_key(name)
            # Predictions of classes are in NAME_class.
            if key not in own and not (predictions and key.startswith(column_key(predictions))):
                raise InputError(
                    f"The mapping has [columns.{name}], which is not in the study. A section has "
                    f"the study's name, one of {quoted(study.names)}, and name = is the table's."
                )
            if key not in keys:
                raise InputError(
                    f"The mapping takes {name!r} from the column {self.site_name(name)!r}, which "
                    "the table lacks. Correct the name, or remove that section."
                )
            if source.converts and key in columns and columns[key].levels:
                raise InputError(f"{name!r} has levels, so the mapping cannot give it a factor.")
        converts = self.source(study.outcome).converts
        if converts and predictions and not self.source(predictions).converts:
            raise InputError(
                f"The mapping converts the outcome, so give [columns.{predictions}] a factor "
                "too: 1 if the predictions are in the study's units."
            )


def _cell_key(value: object) -> str:
    """An empty cell makes a frame's or a spreadsheet's 1 into 1.0, so the two are one value."""
    return level_text(value).removesuffix(".0")


def _require_one_meaning(levels: Iterable[tuple[object, object]]) -> None:
    seen: dict[str, tuple[object, str]] = {}
    for key, level in levels:
        earlier, meaning = seen.setdefault(_cell_key(key), (key, level_text(level)))
        if meaning != level_text(level):
            raise InputError(
                f"levels has {earlier!r} and {key!r}, which are the same value in a table, but "
                "gives them different meanings. Keep one, or recode the table."
            )


def _with_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each column's section is checked alone, so that a refusal can name it."""
    if not isinstance(settings.get("columns"), Mapping):
        return dict(settings)
    columns = {}
    for name, section in settings["columns"].items():
        with naming(f"[columns.{name}]"):
            levels = section.get("levels") if isinstance(section, Mapping) else None
            if isinstance(levels, Mapping):
                _require_one_meaning(levels.items())
                section = {**section, "levels": {level_text(k): v for k, v in levels.items()}}
            columns[str(name)] = _converted(section, ColumnSource)
    return {**settings, "columns": columns}


def _converted(settings: Any, cls: type[T]) -> T:
    try:
        return msgspec.convert(msgspec.to_builtins(settings, enc_hook=_plain), cls)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(str(error).replace("`$.", "`")) from None


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"A {type(value).__name__} is not a setting. Give numbers, text or lists.")
    return value.tolist()


def as_mapping(mapping: FilePath | Mapping[str, Any] | None) -> SiteMapping | None:
    """The mapping that a file's path, or a dictionary of its settings, gives."""
    if mapping is None:
        return None
    if isinstance(mapping, str | os.PathLike):
        return read_toml(mapping, SiteMapping, _with_sections)
    if not isinstance(mapping, Mapping):
        raise InputError("mapping must be a mapping file's path, or a dict of its settings.")
    with naming("mapping"):
        return _converted(_with_sections(mapping), SiteMapping)
