"""The base of everything that is sent or saved: frozen, typed and checked on construction."""

from typing import Any, ClassVar, NamedTuple, dataclass_transform

import msgspec
import numpy as np
from msgspec.structs import force_setattr

from fedquantile.arrays import Floats
from fedquantile.errors import SummaryError

# Far above any measurement, and low enough that products of a few such numbers stay finite.
MAX_MAGNITUDE = 1e100


class InvalidMessage(SummaryError):
    """A message's fields do not fit together. The codec adds the file's name."""


class Item(NamedTuple):
    """One line of the steward's sheet."""

    field: str
    meaning: str
    numbers: int


@dataclass_transform(frozen_default=True)  # so that mypy knows subclasses to be frozen too
class Message(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """A record whose fields may be `Floats`, `Ints` or other messages.

    A subclass validates itself in `__post_init__`, which runs both when it is built and when it
    is decoded. One that is a whole file or network message names its `KIND`.
    """

    KIND: ClassVar[str]

    def expect(self, field: str, shape: tuple[int | None, ...], *, finite: bool = True) -> Any:
        """Check an array field's shape (None is any length) and values, freeze it, and return it.

        With `finite=False` infinities pass; NaN never does.
        """
        # A C-ordered copy: a message then computes the same bits before and after its journey.
        array = np.array(getattr(self, field), order="C")
        if array.size == 0 and array.ndim < len(shape):
            array = array.reshape(*array.shape, *(size or 0 for size in shape[array.ndim :]))
        if array.shape != shape and (
            array.ndim != len(shape)
            or any(size not in (None, own) for size, own in zip(shape, array.shape, strict=True))
        ):
            raise InvalidMessage(f"{field} has shape {array.shape}, where {shape} is expected")
        allowed = np.abs(array) <= MAX_MAGNITUDE
        if np.count_nonzero(allowed if finite else allowed | np.isinf(array)) < array.size:
            raise InvalidMessage(f"{field} holds a number that is not finite, or is beyond 1e100")
        array.flags.writeable = False
        force_setattr(self, field, array)
        return array

    def expect_covariance(self, field: str, size: int) -> None:
        """Check that a field of shape (size, size) is symmetric and semi-definite."""
        check_covariance(self.expect(field, (size, size)), field)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _same(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other  # msgspec's own would compare identities

    def __hash__(self) -> int:
        return hash(type(self))


def check_covariance(matrices: Floats, field: str) -> None:
    variances = np.diagonal(matrices, axis1=-2, axis2=-1)
    require(bool((variances >= 0).all()), f"{field} has a negative variance")
    scale = np.sqrt(variances)
    bound = scale[..., :, None] * scale[..., None, :]
    require(bool((np.abs(matrices) <= bound * 1.000001).all()), f"{field} is not semi-definite")
    # On the scale of correlations, so that the test does not depend on units.
    unit = np.divide(matrices, bound, out=np.zeros_like(matrices), where=bound > 0)
    symmetric = (np.abs(unit - np.swapaxes(unit, -1, -2)) <= 1e-7).all()
    require(bool(symmetric), f"{field} is not symmetric")
    try:
        np.linalg.cholesky(unit + 1e-7 * np.eye(unit.shape[-1]))
    except np.linalg.LinAlgError:
        raise InvalidMessage(f"{field} is not semi-definite") from None


def require(condition: bool, fault: str) -> None:
    """Refuse a message unless `condition` holds."""
    if not condition:
        raise InvalidMessage(fault)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Message) and type(other) is type(one):
        return all(_same(getattr(one, f), getattr(other, f)) for f in one.__struct_fields__)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
