"""A site's own predictor for a study."""

from collections.abc import Sequence
from typing import Any

from fedquantile.conformal.classifier import PersonalizedConformalClassifier
from fedquantile.conformal.regressor import PersonalizedConformalRegressor
from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.errors import quoted
from fedquantile.notes import remark
from fedquantile.study.study import Study
from fedquantile.tables.rows import Rows


def predictor_for(study: Study, *, seed: int = 0, **settings: Any) -> Personalized:
    """The study's conformal predictor, not yet fitted."""
    regression = study.task == "regression"
    cls = PersonalizedConformalRegressor if regression else PersonalizedConformalClassifier
    return cls(study=study, random_state=seed, **settings)


def personalize(
    rows: Rows,
    sources: Sequence[SummaryLike] | Any,
    *,
    site: str,
    calibration_share: float | None = None,
    **settings: Any,
) -> Personalized:
    """Fit and calibrate a site's predictor. `sources` are summaries, or networks from rounds."""
    assert rows.study is not None
    if isinstance(sources, Sequence):
        found = collect(sources, study=rows.study, check_units=False)
        if lacking := [
            summary.site for summary in found if summary.models and not summary.conformal
        ]:
            remark(
                f"The summary of {quoted(lacking)} serves the coefficients only, and is left out."
            )
        sources = [summary for summary in found if summary.conformal is not None]
    return predictor_for(rows.study, **settings).fit_conformalize(
        rows, None, sources=sources, site=site, calibration_share=calibration_share
    )
