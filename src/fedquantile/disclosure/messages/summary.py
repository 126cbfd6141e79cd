"""The one file that a site releases."""

from collections import Counter
from typing import Any, ClassVar

from msgspec import field

from fedquantile.disclosure import codec
from fedquantile.disclosure.message import Item, Message, require
from fedquantile.disclosure.messages.conformal import ConformalPart
from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.fits import ModelPart, Moments, OutcomeScale
from fedquantile.disclosure.messages.predictor import PredictorPart
from fedquantile.disclosure.messages.totals import Member
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import MAX_SITE_NAME, RowCounts
from fedquantile.files import FilePath
from fedquantile.study.column import Column
from fedquantile.study.limits import MAX_MODELS, MAX_TERMS
from fedquantile.study.names import column_key
from fedquantile.study.study import Task
from fedquantile.tables.design import Design

PARTS = ("conformal", "predictor", "description")
_MEANINGS = {
    "rows": "how many rows were used, left out and imputed",
    "moments": "the mean and spread of each column, level and the outcome",
    "outcomes": "each model's outcome: its mean, spread and step, and any uneven visits' times",
    "models.covariance": "how each model's terms vary together",
    "models.fit": "each model's coefficients, and their sampling error",
    "description": "for Table 1: counts, means, spreads and quartiles, also by exposure",
    "predictor": "penalised curves for the outcome, and for the size of their errors",
    "predictor.trees": "boosted trees for the outcome",
    "conformal": "penalised curves for the errors of a prediction",
}


# Its `__dict__` keeps the checksum of the file that it came from, which may be of an older format.
class Summary(Message, kw_only=True, dict=True):
    """What one site releases. It is frozen, and only a `summarize` makes it.

    Fields other than the attributes below follow the file format, and are not for programs.

    Attributes
    ----------
    site : str
        The site's name.
    columns : tuple of Column
        Those that the site holds, with the levels that occur.
    rows : object
        `rows.used` and `rows.left_out` count the site's rows.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> fq.FederatedQuantileRegressor().summarize(X[:, :1], X[:, 1], site="north").rows.used
    100
    """

    KIND: ClassVar[str] = "summary"

    site: str
    study: str | None  # the fingerprint
    study_base: str | None = None  # the same without further levels
    task: Task
    rows: RowCounts
    columns: tuple[Column, ...]
    classes: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()  # columns with too many empty cells
    withheld: tuple[str, ...] = ()  # columns that have no level which may be named
    policy: Policy
    noise: float = 0.0  # the policy's, unless the figures are exact
    rehearsal: bool = False  # the noise is from a key that is no secret
    member: Member | None = None  # what the site needs in order to take part in sealed totals
    moments: Moments
    conformal: ConformalPart | None = None
    predictor: PredictorPart | None = None
    description: Description | None = None
    models: dict[str, ModelPart] = field(default_factory=dict)
    outcomes: dict[str, OutcomeScale] = field(default_factory=dict)  # of each model
    models_left_out: dict[str, str] = field(default_factory=dict)  # with the reason

    def __post_init__(self) -> None:
        require(0 < len(self.site) <= MAX_SITE_NAME, "the site's name is empty or too long")
        names = Design(self.columns).terms
        require(len(names) <= MAX_TERMS, f"it has more than the limit of {MAX_TERMS} terms")
        keys = {column_key(column.name) for column in self.columns}
        distinct = len(keys) == len(self.columns) and len(set(names)) == len(names)
        require(distinct, "two columns or terms have the same name")
        require(len(self.moments.mean) == len(names), "the moments do not match the columns")
        require(len(set(self.classes)) == len(self.classes), "a class is listed twice")
        require(not self.classes or self.task == "classification", "classes belie the task")
        require(
            0 <= self.noise <= 1 and (not self.member or self.member.site == self.site),
            "a bad member",
        )
        if self.predictor is not None:
            outputs = max(len(self.classes), 1)
            require(self.predictor.outputs == outputs, "the models do not match the classes")
        if self.description is not None:
            whole = self.description.groups[0]
            agrees = set(whole.outcome.counts) <= set(self.classes)
            require(agrees, "the description is of other rows")
        for part in parts_of(self).values():
            part.check(self.columns)
        require(len(self.models) + len(self.models_left_out) <= MAX_MODELS, "too many models")

    def save(self, path: FilePath) -> None:
        """Write the summary as JSON; `fedquantile.load` reads it.

        At the site that made it, this is a release: it is checked against the log, and entered
        there.

        Parameters
        ----------
        path : path
            The file.
        """
        codec.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        # With the checksum, which a worker process would otherwise compute again for each target.
        return *super().__reduce__()[:2], {k: v for k, v in vars(self).items() if k == "checksum"}

    def __repr__(self) -> str:
        parts = [*parts_of(self), *(["models"] if self.models else [])]
        return (
            f"Summary(site={self.site!r}, rows={self.rows.used}, left_out={self.rows.left_out}, "
            f"columns={[column.name for column in self.columns]}, parts={parts})"
        )


def parts_of(summary: Summary) -> dict[str, Any]:
    """The parts that a summary has, by name."""
    return {name: part for name in PARTS if (part := getattr(summary, name)) is not None}


def contents(summary: Summary) -> list[Item]:
    """Every field that rests on the site's rows, for the steward's sheet."""
    counts: Counter[str] = Counter()
    body = codec.to_body(summary)
    for name in ("rows", "moments", "outcomes", "description", "conformal"):
        counts[name] = _numbers(body.get(name))
    for name, value in (body.get("predictor") or {}).items():
        counts["predictor.trees" if name == "trees" else "predictor"] += _numbers(value)
    for model in body["models"].values():
        counts["models.fit"] += _numbers(model["fit"])
        counts["models.covariance"] += _numbers(
            [model[name] for name in ("rows", "mean", "covariance")]
        )
    return [
        Item(name, meaning, counts[name])
        for name, meaning in _MEANINGS.items()
        if counts[name] and summary.rows.used
    ]


def _numbers(value: Any) -> int:
    if isinstance(value, list) and set(map(type, value)) <= {int, float}:
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_numbers, value.values() if isinstance(value, dict) else value))
    return int(isinstance(value, int | float) and not isinstance(value, bool))


def held_columns(summary: Summary) -> tuple[str, ...]:
    """Those that the site holds, whether or not its summary has their figures."""
    if summary.member is not None:
        return summary.member.columns
    return tuple(column.name for column in summary.columns)
