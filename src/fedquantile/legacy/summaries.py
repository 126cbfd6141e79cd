"""Summaries of formats 1 and 2, whose fits came with the parts of their sandwich."""

from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri, owens_t

from fedquantile.arrays import Floats
from fedquantile.linear import packed, symmetric

Body = dict[str, Any]


def current_summary(body: Body) -> Body:
    if (fit := body.pop("quantile", None)) is not None:
        # A fit on all columns stood beside the models.
        shared = {name: body[name] for name in ("rows", "columns", "moments")}
        body["models"] = {
            "main": {"formula": "", "terms": body["columns"], "quantile": fit} | shared
        }
    models, reasons = {}, body.get("models_left_out", {})
    for name, old in body.get("models", {}).items():
        if not old["quantile"]["quantiles"]:
            reasons[name] = "Its follow-up reaches none of the quantiles."
        elif min(old["quantile"]["sparsity"]) <= 0:
            reasons[name] = "Its summary has no fit, because its outcome is constant."
        else:
            models[name] = _model(old)
    moments = {k: v for k, v in body["moments"].items() if k not in ("covariance", "smallest_cell")}
    return body | {"models": models, "models_left_out": reasons, "moments": moments}


def _model(old: Body) -> Body:
    fit, moments = old["quantile"], old["moments"]
    covariance = np.array(moments["covariance"], float).reshape(2 * [len(moments["mean"])])
    terms, follow_up = np.array(fit["terms"], int), fit.get("follow_up", {})
    errors = _errors(fit, block_diag(1.0, covariance[np.ix_(terms, terms)]), old["rows"]["used"])
    kept = ("quantiles", "terms", "slopes", "sparsity", "sparsity_rows", "weighted", "clusters")
    shared = ("formula", "rows", "columns", "terms", "withheld")
    return {name: old[name] for name in shared if name in old} | {
        "mean": moments["mean"],
        "covariance": packed(covariance).tolist(),
        "covariance_rows": fit["independent_rows"],
        "fit": {name: fit[name] for name in kept if name in fit}
        | {
            "asked": follow_up.get("asked", fit["quantiles"]),
            "reach": follow_up.get("reach", 1.0),
            "at_mean": fit["level"],
            "errors": packed(errors).tolist(),
            "errors_rows": fit["independent_rows"],
            "spread": float(np.median(fit["spread"])) or min(fit["sparsity"]),
            "smoothed": bool(fit.get("smoothing")),
            "tied": any(fit["tied"]),
        },
    }


def _errors(fit: Body, moments: Floats, rows: int) -> Floats:
    """The covariance of each quantile's fit. A matrix that was left out is that of like errors."""
    taus, size = np.array(fit["quantiles"]), len(moments)
    density = moments if fit.get("density") is None else np.array(fit["density"])
    kernel = density if fit.get("kernel") is None else np.array(fit["kernel"])
    curvature = density + np.array(fit["kernel_trust"])[:, None, None] * (kernel - density)
    bread = np.array(fit["sparsity"])[:, None, None] * np.linalg.inv(curvature)
    if fit.get("scores") is None:
        # The variance of a smoothed sign, under normal errors.
        squared = fit.get("smoothing", 0.0) ** 2
        variance = taus * (1 - taus) - 2 * owens_t(ndtri(taus), (squared / (2 + squared)) ** 0.5)
        meat = variance[:, None, None] * moments / rows
    else:
        meat = np.einsum("qiqj->qij", np.reshape(fit["scores"], 2 * (len(taus), size)))
    errors = symmetric(bread @ meat @ bread)
    growth = np.sqrt(1 + np.array(fit.get("imputation", 0.0)) / np.einsum("qii->qi", errors))
    return errors * growth[:, :, None] * growth[:, None, :]
