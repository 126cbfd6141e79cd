"""The folder that `run` and `demo` write."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.files import all_or_nothing, aside, write_atomic
from fedquantile.notes import warn
from fedquantile.steps.run import RunResult
from fedquantile.study.study import study_file
from fedquantile.tables.writing import write_frame

Writers: TypeAlias = Mapping[str, Callable[[Path], None]]  # by path within the folder

FIXED_NAMES = ("study.toml", "model.json", "coefficients.csv", "holdout.csv", "report.html")
SITE_FOLDERS = ("summaries", "predictors")


def file_names(sites: Iterable[str]) -> dict[str, str]:
    """A file name for each site, safe and distinct on any file system."""
    sites = list(sites)
    digits = len(str(len(sites)))
    slugs = (re.sub(r"[^a-z0-9]+", "-", site.lower()).strip("-")[:40] or "site" for site in sites)
    return {
        s: f"{n:0{digits}}-{slug}.json"
        for n, (s, slug) in enumerate(zip(sites, slugs, strict=True), 1)
    }


def run_writers(result: RunResult, sites: Iterable[str]) -> Writers:
    """How to write each of a run's files but the report."""
    names = file_names(sites)
    writers: dict[str, Callable[[Path], None]] = {
        "study.toml": partial(
            write_atomic, data=study_file(result.study, result.left_out, result.advice)
        ),
        "holdout.csv": partial(write_frame, frame=result.holdout),
    }
    if result.model is not None:
        writers["model.json"] = result.model.save
        writers["coefficients.csv"] = partial(write_frame, frame=result.model.coef_table())
    writers |= {f"summaries/{names[one.site]}": one.save for one in result.summaries}
    return writers | {f"predictors/{names[s]}": one.save for s, one in result.predictors.items()}


def write_folder(folder: Path, writers: Writers, last: Callable[[Path], None]) -> None:
    """Write all files aside, call `last` on that place, and only then move them into `folder`."""
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with aside(folder) as place:
            place.mkdir()
            for name, write in writers.items():
                (place / name).parent.mkdir(exist_ok=True)
                write(place / name)
            last(place)
            names = [path.relative_to(place) for path in place.rglob("*") if path.is_file()]
            with all_or_nothing(folder / relative for relative in names):
                for relative in names:
                    _move(place / relative, folder / relative)
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()
    present = [folder / name for name in FIXED_NAMES if (folder / name).exists()]
    present += [path for name in SITE_FOLDERS for path in sorted((folder / name).glob("*.json*"))]
    if stale := [path for path in present if path.relative_to(folder) not in names]:
        text = f"These files are not from this run, and are left as they were: {quoted(stale)}."
        warn(DataWarning, text)


def _move(written: Path, final: Path) -> None:
    try:
        final.parent.mkdir(exist_ok=True)
        os.replace(written, final)
    except OSError as error:
        raise InputError(
            f"Cannot write {final}: {error.strerror}. If another program has it open, close it. "
            "No result was changed."
        ) from None
