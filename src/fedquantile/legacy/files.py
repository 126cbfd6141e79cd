"""The bodies of earlier formats' files, rearranged as the current format has them."""

import hashlib
import re
from typing import Any

import msgspec
import numpy as np

from fedquantile.legacy.summaries import current_summary

Body = dict[str, Any]

# The fields that held whole numbers. A JSON tool may have written any other's 1.0 as 1.
_WHOLE_NAMES = """
cells class_units classes clusters counts cut_terms dimensions empty events fewest fewest_rows
flagged frequencies groups held imputed imputed_cells incomplete kernel_rows labels leaves
max_answers min_cell min_leaf min_rows misfit_df most_rounds n_terms near_people no_outcome nodes
number numbers people positions ramp_terms rare rounds rows seed smallest_cell starts terms units
used varying widths zero_weight
"""
_WHOLE = frozenset(_WHOLE_NAMES.split())


def is_intact(body: Body, checksum: str, data: bytes) -> bool:
    """Whether the body has its checksum, which told 1.0 from 1."""
    if _checksum(body) == checksum:
        return True
    signed = msgspec.json.decode(re.sub(rb"(?<=[\[,:\s])-0(?=[\],\s}])", b"-0.0", data))["body"]
    return any(
        _checksum(_with_floats(signed, False, _WHOLE - set(floats))) == checksum
        for floats in ((), ("counts",), ("labels",), ("counts", "labels"))
    )


def current_kind(kind: str) -> str:
    return "quantile-model" if kind == "quantile-plan" else kind


def current_policy(settings: Body) -> Body:
    """More noise stands in for the check of cross-tabulations."""
    kept = {name: value for name, value in settings.items() if name != "check_cross_tabs"}
    return {"noise": 0.5, **kept} if settings.get("check_cross_tabs") is True else kept


def current_body(kind: str, body: Body) -> Body:
    """The body of a file of this `kind`, as it was written."""
    body = _with_current_releases(body)
    if kind == "summary":
        return current_summary(body)
    if kind.endswith("-predictor"):
        return _predictor(body)
    if kind == "private-rows":
        notice = body.pop("notice")
        return {"notice": notice, "exact": _renamed(body, pulls="influence", spare="variances")}
    if kind == "quantile-plan":
        return body | {"models": list(map(_model, body["models"]))}
    if kind == "quantile-model":
        shared = {name: body[name] for name in ("releases", "left_out")}
        picked = bool(body.get("name"))
        return {
            "models": [_model(body)],
            "refusals": {},
            "own_notes": [],
            "picked": picked,
        } | shared
    return body


def _with_current_releases(value: Any) -> Any:
    """Policies and the lists of what a site released, wherever they lie."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_with_current_releases, value))
    if not isinstance(value, dict):
        return value
    body = {name: _with_current_releases(item) for name, item in value.items()}
    if {"checksum", "items"} <= body.keys():
        body["items"] = [item[:3] for item in body["items"]]
    return current_policy(body) if "min_leaf" in body else body


def _model(body: Body) -> Body:
    """A model on all columns had no formula, and its columns' moments were its terms'."""
    if body.get("formula") is not None:
        return body
    result = body["result"]
    sizes = [len(column.get("levels", ())) for column in result["columns"]]
    places = np.cumsum([0, *(size - 1 if size else 1 for size in sizes)])
    moments = np.zeros((2, places[-1]))
    moments[:, result["varying"]] = (
        result["column_mean"],
        np.diag(result["column_covariance"]) ** 0.5,
    )
    parts = []
    for size, own in zip(sizes, np.split(moments, places[1:-1], axis=1), strict=True):
        share = np.clip(1 - own[0].sum(), 0, 1)
        parts += [np.array([[share], [(share * (1 - share)) ** 0.5]])] * bool(size) + [own]
    mean, spread = np.hstack(parts).tolist()
    return body | {
        "formula": {"text": "", "columns": result["columns"], "mean": mean, "spread": spread}
    }


def _predictor(body: Body) -> Body:
    """Flags and optional fields said which predictor and calibrator it had."""
    names = "uses layer class_model stack error_layer reads_layer localizer upper_bounds"
    old = {name: body.pop(name, None) for name in names.split()}
    kinds = {"layer": "Ridge", "class_model": "ClassModel", "stack": "Stack"}
    body["predictor"] = _one_of(old, kinds) or {"type": "UsersModel"}
    localizer = old["localizer"] and _localizer(old["localizer"])
    if old["reads_layer"]:
        timed = old["upper_bounds"] or {}
        calibrator = {
            "type": "Times" if timed else "Residuals",
            "errors": old["error_layer"],
            **timed,
        }
    elif body["labels"]:
        calibrator = {
            "type": "Sets",
            "localizer": localizer,
            "likeliest_first": body["method"] != "split",
        }
    else:
        calibrator = {"type": "Scores", "localizer": localizer}
    for part, settings in (("kernel", "kernel_settings"), ("generator", "network_settings")):
        if (old["localizer"] or {}).get(part) and not body.get(settings):
            body[settings] = {}
    calibration = body.get("calibration") or {}
    if (thresholds := calibration.pop("thresholds", None)) is not None:
        units = calibration["groups"] or calibration["rows"]
        floors, limits = ["-inf"] * len(thresholds), [[one] for one in thresholds]
        calibration["cells"] = [{"level": None, "units": units, "limits": limits, "floors": floors}]
    for cell in calibration.get("cells", ()) if old["stack"] else ():
        # Its cosines depend on the processor, and tied rows must stay covered.
        cell["limits"] = [
            [x if isinstance(x, str) else x + 3e-6 * (abs(x) + bool(localizer)) for x in row]
            for row in cell["limits"]
        ]
    private = calibration.pop("private_rows", None)
    return body | {"calibrator": calibrator, "uses": old["uses"], "private_rows": private}


def _localizer(old: Body) -> Body:
    old = old | {
        "own": old.get("own") and {"model": old["own"]},
        "probe": old.get("probe") and {"probe": old["probe"]},
        **{
            name: old.get(name) and _renamed(old[name], layer="ridge")
            for name in ("layer", "layer_mixture")
        },
    }
    own = {
        "layer": "RidgeDistribution",
        "own": "AveragedSources",
        "kernel": "KernelDistribution",
        "generator": "Generator",
        "probe": "UsersDistribution",
    }
    mixtures = {
        "layer_mixture": "RidgeDistribution",
        "averaged": "AveragedSources",
        "network_mixture": "GeneratorMixture",
    }
    return {
        "inputs": _one_of(old, {"terms": "Terms", "inputs": "ScoreInputs"}),
        "unit": old["unit"],
        "own": _one_of(old, own),
        "mixture": _one_of(old, mixtures),
        "ratio": _one_of(old, {"classifier": "ClassifierRatio", "network_ratio": "RatioNetwork"}),
        "weight": old.get("weight", 1.0),
    }


def _one_of(old: Body, kinds: dict[str, str]) -> Body | None:
    """The field that is set, tagged with its kind."""
    return next(
        ({"type": kind, **old[name]} for name, kind in kinds.items() if old.get(name)), None
    )


def _renamed(body: Body, **names: str) -> Body:
    return {names.get(name, name): value for name, value in body.items()}


def _checksum(body: Any) -> str:
    try:
        return hashlib.sha256(msgspec.msgpack.encode(body, order="sorted")).hexdigest()
    except OverflowError:  # 1e20, written out in full
        return ""


def _with_floats(value: Any, whole: bool, names: frozenset[str], field: str = "") -> Any:
    if isinstance(value, dict):
        # Counts by level have the levels for keys, and an answer's `imputed` is an array of floats.
        return {
            key: _with_floats(
                item,
                (field == "counts" or key in names)
                and not (key == "imputed" and isinstance(item, list)),
                names,
                key,
            )
            for key, item in value.items()
        }
    if field == "items" and value and isinstance(value[0], str):
        return [*value[:4], _with_floats(value[4], False, names), *value[5:]]
    if isinstance(value, list):
        return [_with_floats(item, whole, names, field) for item in value]
    return float(value) if type(value) is int and not whole else value
