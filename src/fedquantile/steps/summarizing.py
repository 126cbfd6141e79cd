"""A site's summary for a whole study."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedquantile.conformal.settings import study_settings
from fedquantile.conformal.source import prediction_parts
from fedquantile.disclosure.describing import description_of
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Log, Site
from fedquantile.errors import InputError
from fedquantile.files import FilePath
from fedquantile.quantile.site_fit import coefficient_parts
from fedquantile.steps.reading import read_rows
from fedquantile.study.mapping import as_mapping
from fedquantile.study.study import Study, as_study
from fedquantile.tables.readers.cells import ReadOptions, mapped
from fedquantile.tables.readers.frames import raw_table
from fedquantile.tables.rows import table_rows


def summarize(
    study: Study | FilePath,
    table: Any,
    *,
    site: str,
    policy: Policy | FilePath = "default",
    predictions: str | None = None,
    random_state: int = 0,
    only: str | None = None,
    mapping: FilePath | Mapping[str, Any] | None = None,
    log: Log = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
) -> Summary:
    """A site's summary for a whole study: the very one that `fedquantile summarize` writes.

    Parameters
    ----------
    study : Study or path
        The study that all sites share.
    table : DataFrame or path
        The site's rows, with the outcome and any weight and id that the study names.
    site : str
        The site's name.
    policy : Policy, path, "default" or "strict", default="default"
        The site's disclosure policy.
    predictions : str, optional
        The column that holds a model's predictions, as for the command's `--predictions`.
    random_state : int, default=0
        Seeds the folds, as the command's `--seed` does.
    only : {"coefficients", "predictions"}, optional
        Release only what that purpose needs.
    mapping : path or dict, optional
        The site's mapping file, or its settings: its own column names, level codes and units.
    log : path or True, optional
        The site's release log, or True for the usual one. The summary is entered in it at once,
        as if it were sent. Otherwise it is entered in the usual log when it is saved.
    separator : str, optional
        What separates a text file's cells. This and the next four are worked out from the file,
        and needed only when a refusal asks for one.
    decimal : {".", ","}, optional
        The file's decimal mark.
    encoding : str, optional
        The encoding of the file's text, such as "cp1251".
    sheet : str, optional
        The sheet of a workbook.
    header_line : int, optional
        The line that names the columns, counted from 1.

    Returns
    -------
    Summary
        By default it serves the coefficients, Table 1 and other sites' predictions.

    Examples
    --------
    >>> study = fq.Study(outcome="cost", columns=[fq.Column("age")])
    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["age", "cost"])
    >>> fq.summarize(study, table, site="north").rows.used
    60
    """
    agreed = as_study(study)
    if agreed is None:
        raise InputError("study must be a fedquantile.Study, or the path of a study file.")
    own = as_mapping(mapping)
    options = ReadOptions(
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        header_line=header_line,
    )
    if isinstance(table, str | os.PathLike):
        options = replace(options, mapping=own)
        rows = read_rows(table, agreed, predictions=predictions, options=options)
    elif needless := [name for name, value in vars(options).items() if value is not None]:
        raise InputError(f"{needless[0]}= is for reading a file, but table is a frame. Omit it.")
    else:
        raw = mapped(raw_table(table), own) if own else table
        rows = table_rows(raw, agreed, predictions, site=site_name(site))
    return study_summary(
        Site(rows, site=site, policy=policy), seed=random_state, only=only, log=log
    )


def study_summary(
    site: Site, *, seed: int = 0, only: str | None = None, log: Log = None
) -> Summary:
    """Every part that the study needs and the rows can carry."""
    data = site.data
    assert data.study is not None
    if only not in (None, "coefficients", "predictions"):
        raise InputError(f"only must be 'coefficients' or 'predictions'; got {only!r}.")
    if only == "coefficients":
        if not site.plan:
            raise InputError("This classification study lists no models. Release its predictions.")
        if data.predictions is not None:
            raise InputError("The coefficients have no use for a model's predictions. Omit them.")
        return site.summarize(**coefficient_parts(site), log=log)
    # First, since a value outside a formula's domain refuses the table.
    fits = {} if only else coefficient_parts(site)
    parts = prediction_parts(study_settings(data.study, seed), data)
    description = None if only or data.too_few else description_of(data)
    return site.summarize(**parts, **fits, description=description, log=log)
