"""A site's disclosure policy. It is the site's own: nothing that the site receives can alter it."""

import os
from typing import Any, Literal, TypeAlias, overload

import msgspec

from fedquantile.errors import InputError, PolicyError
from fedquantile.files import FilePath
from fedquantile.legacy.files import current_policy
from fedquantile.study.toml import read_toml

OptIn: TypeAlias = Literal["allow_networks", "allow_order_statistics", "allow_unsmoothed_rounds"]


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """What a site lets out. This is not differential privacy.

    Where the rows have an id, or `groups`, every rule counts people in place of rows.

    Parameters
    ----------
    min_rows : int, default=20
        The fewest usable rows with which a summary, or one of its models, holds any figure. A
        smaller site takes part through sealed totals alone.
    min_cell : int, default=11
        The smallest count that is given, and the fewest rows of a level whose slope is.
    noise : float, default=1/3
        The secret noise in each figure, over that figure's own sampling error.
    max_parameters_per_row : float, default=0.33
        The most coefficients, or effective degrees of freedom, of any one model.
    min_leaf : int, default=10
        The fewest rows behind a tree's leaf or a knot, if that is more than `min_cell`.
    max_row_share : float, default=0.9
        The greatest leverage of one row. The slopes of a column that gives more are not released.
    allow_trees : bool, default=True
        Release boosted trees.
    allow_networks : bool, default=False
        Release networks' weights and gradients.
    allow_order_statistics : bool, default=False
        Release exact figures, with no noise, as the ensemble's paper does. They give rows away.
    allow_unsmoothed_rounds : bool, default=False
        Answer the requests of `method="exact"`, whose totals have no noise.
    max_releases : int, default=10
        The most different summaries of mostly the same people, by the log.
    max_answers : int, default=16
        The most different answers about mostly the same people, by the log.

    Examples
    --------
    >>> Policy(min_rows=50).min_cell, Policy.strict().noise
    (11, 0.5)
    """

    min_rows: int = 20
    min_cell: int = 11
    noise: float = 1 / 3
    max_parameters_per_row: float = 0.33
    min_leaf: int = 10
    max_row_share: float = 0.9
    allow_trees: bool = True
    allow_networks: bool = False
    allow_order_statistics: bool = False
    allow_unsmoothed_rounds: bool = False
    max_releases: int = 10
    max_answers: int = 16

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if name.startswith("min_") or name in ("max_releases", "max_answers"):
                valid, form = type(value) is int and value >= 1, "a whole number from 1"
            elif name == "noise":
                valid, form = isinstance(value, float | int) and 0.1 <= value <= 1, "from 0.1 to 1"
            elif name.startswith("max_"):
                valid = isinstance(value, int | float) and 0 < value < float("inf")
                form = "a positive number"
            else:
                valid, form = isinstance(value, bool), "true or false"
            if not valid:
                raise InputError(f"The policy's {name} must be {form}; got {value!r}.")

    @classmethod
    def strict(cls) -> "Policy":
        """Half as much noise again, and no trees.

        Returns
        -------
        Policy
            The strict preset.
        """
        return cls(noise=0.5, allow_trees=False)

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
    if not isinstance(policy, str | os.PathLike):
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
    return {**msgspec.structs.asdict(_PRESETS[preset]), **current_policy(settings)}
