"""Why a live study stops."""

from fedquantile.errors import FedQuantileError


class LiveError(FedQuantileError):
    """A process, a connection or the other side failed."""


class QuorumError(LiveError):
    """Too few sites remain."""
