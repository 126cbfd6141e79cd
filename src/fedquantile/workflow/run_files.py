"""The folder that `run` and `demo` write."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

from fedquantile.data.study import study_file
from fedquantile.data.writing import write_frame
from fedquantile.errors import DataWarning, quoted
from fedquantile.files import write_atomic
from fedquantile.notes import warn
from fedquantile.workflow.run import RunResult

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
        "study.toml": partial(write_atomic, data=study_file(result.study, result.left_out)),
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
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside:
            for name, write in writers.items():
                (Path(aside) / name).parent.mkdir(exist_ok=True)
                write(Path(aside) / name)
            last(Path(aside))
            names = [path.relative_to(aside) for path in Path(aside).rglob("*") if path.is_file()]
            for relative in names:
                (folder / relative).parent.mkdir(exist_ok=True)
                os.replace(aside / relative, folder / relative)
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()
    present = [folder / name for name in FIXED_NAMES if (folder / name).exists()]
    present += [path for name in SITE_FOLDERS for path in sorted((folder / name).glob("*.json"))]
    if stale := [path for path in present if path.relative_to(folder) not in names]:
        text = f"These files are not from this run, and are left as they were: {quoted(stale)}."
        warn(DataWarning, text)
