"""A site's summary for a whole study, and its answers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedquantile.conformal.settings import study_settings
from fedquantile.conformal.source import prediction_parts
from fedquantile.disclosure import codec
from fedquantile.disclosure.describing import description_of
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.sums import RoundAnswer, RoundRequest
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Log, Site
from fedquantile.errors import (
    DataWarning,
    DisclosureWarning,
    InputError,
    PolicyError,
)
from fedquantile.files import FilePath
from fedquantile.notes import warn
from fedquantile.quantile.rounds.site import sums_steps
from fedquantile.quantile.site_models import coefficient_parts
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
        The site's release log, or True for the commands' own. The summary is checked against it,
        and entered in it as released.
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
    door: Site, *, seed: int = 0, only: str | None = None, log: Log = None
) -> Summary:
    """Every part that the study needs, less a quantile regression that the rows cannot carry."""
    data = door.data
    assert data.study is not None
    if only not in (None, "coefficients", "predictions"):
        raise InputError(f"only must be 'coefficients' or 'predictions'; got {only!r}.")
    if only == "coefficients":
        if data.study.task != "regression":
            raise InputError("A classification study has no coefficients. Release its predictions.")
        if data.predictions is not None:
            raise InputError("The coefficients have no use for a model's predictions. Omit them.")
        return door.summarize(**coefficient_parts(door), log=log)
    # First, since a value outside a formula's domain refuses the table.
    fits = {} if only else _coefficient_parts(data.study, door)
    parts = prediction_parts(study_settings(data.study, seed), data)
    description = None if only else description_of(data)
    return door.summarize(**parts, **fits, description=description, log=log)


def _coefficient_parts(study: Study, door: Site) -> dict[str, Any]:
    if study.task != "regression":
        return {}
    if study.models and not door.models.rows:
        return {"fits": {}}
    try:
        return coefficient_parts(door)
    except InputError as error:
        category = DisclosureWarning if isinstance(error, PolicyError) else DataWarning
        warn(
            category,
            f"{error} The summary has no quantile part, and serves for predictions only.",
            site=door.data.site,
            topic="no quantile part",
        )
        return {}


def answer(door: Site, request: bytes) -> bytes:
    """The answer, which may leave once the door has logged it under its `cap`."""
    data, asked = door.data, codec.decode(request, RoundRequest, source="The request")
    assert data.study is not None
    # Each further quantile would be further points, which the cap does not count.
    planned = {model.name: {*model.quantiles} for model in door.plan}
    queries = asked.queries_to(data.site).items()
    listed = all({*one.quantiles} <= planned.get(name, set()) for name, one in queries)
    if asked.study == data.study.fingerprint and not listed:
        raise PolicyError(
            f"The request asks site {data.site!r} about quantiles that the study does not list."
        )
    return door.answer(sums_steps(door), request)


def cap(door: Site, content: bytes) -> dict[str, Any]:
    """The door's arguments for logging an answer: each of its points counts."""
    points = codec.decode(content, RoundAnswer).points
    return {"count": points, "most": door.data.policy.max_answers}
