"""A site's disclosure policy. It is the site's own: nothing that the site receives can alter it."""

from typing import Any, Literal, TypeAlias, overload

import msgspec

from fedquantile.errors import InputError, PolicyError
from fedquantile.files import FilePath
from fedquantile.study.toml import read_toml

OptIn: TypeAlias = Literal["allow_networks", "allow_order_statistics", "allow_unsmoothed_rounds"]


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """What a site lets out. This is not differential privacy.

    Where the rows have an id, or `groups`, every rule counts people in place of rows.

    Parameters
    ----------
    min_rows : int, default=20
        The fewest usable rows with which a site releases anything.
    min_cell : int, default=3
        The fewest rows of a level or class, and the fewest off a column's commonest value.
    max_parameters_per_row : float, default=0.33
        The most coefficients, or effective degrees of freedom, of any one model.
    min_leaf : int, default=10
        The fewest rows behind a tree's leaf, a knot or a smoothed sum.
    max_row_share : float, default=0.9
        The greatest part that one row may have in a column's sum of squares about its mean.
    check_cross_tabs : bool, default=False
        Apply `min_cell` to the two-way table of each pair of columns too.
    allow_trees : bool, default=True
        Release boosted trees.
    allow_networks : bool, default=False
        Release networks' weights and gradients.
    allow_order_statistics : bool, default=False
        Release figures that are one row's value.
    allow_unsmoothed_rounds : bool, default=False
        Answer the rounds of `method="exact"`.
    max_answers : int, default=16
        The most answers in one study, by the log. One about two sets of slopes counts twice.

    Examples
    --------
    >>> Policy(min_rows=50).min_cell, Policy.strict().min_cell
    (3, 11)
    """

    min_rows: int = 20
    min_cell: int = 3
    max_parameters_per_row: float = 0.33
    min_leaf: int = 10
    max_row_share: float = 0.9
    check_cross_tabs: bool = False
    allow_trees: bool = True
    allow_networks: bool = False
    allow_order_statistics: bool = False
    allow_unsmoothed_rounds: bool = False
    max_answers: int = 16

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if name.startswith("min_") or name == "max_answers":
                valid, form = type(value) is int and value >= 1, "a whole number from 1"
            elif name.startswith("max_"):
                valid = isinstance(value, int | float) and 0 < value < float("inf")
                form = "a positive number"
            else:
                valid, form = isinstance(value, bool), "true or false"
            if not valid:
                raise InputError(f"The policy's {name} must be {form}; got {value!r}.")

    @classmethod
    def strict(cls) -> "Policy":
        """Cells of 11, in cross-tabulations too, and no trees.

        Returns
        -------
        Policy
            The strict preset.
        """
        return cls(min_cell=11, min_leaf=11, check_cross_tabs=True, allow_trees=False)

    @classmethod
    def load(cls, path: FilePath) -> "Policy":
        """Read a TOML file of these settings, which may start from `preset = "strict"`.

        Parameters
        ----------
        path : path
            The file.

        Returns
        -------
        Policy
            The policy that the file describes.
        """
        return read_toml(path, cls, _with_preset)


@overload
def as_policy(policy: Policy | FilePath) -> Policy: ...
@overload
def as_policy(policy: None) -> None: ...
def as_policy(policy: Policy | FilePath | None) -> Policy | None:
    """The policy that a `policy=` argument gives. None is that of a file which recorded none."""
    if policy is None or isinstance(policy, Policy):
        return policy
    if isinstance(policy, str) and policy in _PRESETS:
        return _PRESETS[policy]
    if not isinstance(policy, str) and not hasattr(policy, "__fspath__"):
        raise InputError("policy must be 'default', 'strict', a fedquantile.Policy or a path.")
    return Policy.load(policy)


def parameter_budget(policy: Policy, people: int) -> float:
    """The most coefficients, or effective degrees of freedom, that one model may have."""
    return policy.max_parameters_per_row * people + 1e-9


def require_opt_in(policy: Policy, opt_in: OptIn, site: str, what: str) -> None:
    """Refuse to release `what` unless the site has opted in."""
    if not getattr(policy, opt_in):
        raise PolicyError(
            f"Site {site!r} does not release {what}. To allow it, the site sets {opt_in} = true "
            f"in its policy file, or passes Policy({opt_in}=True)."
        )


_PRESETS = {"default": Policy(), "strict": Policy.strict()}


def _with_preset(settings: dict[str, Any]) -> dict[str, Any]:
    preset = settings.pop("preset", "default")
    if not isinstance(preset, str) or preset not in _PRESETS:
        raise InputError("preset must be 'default' or 'strict'.")
    return {**msgspec.structs.asdict(_PRESETS[preset]), **settings}
