"""Flower's SuperNode, with more patience. It is a process of its own, started by `node`."""

from typing import Any

import httpx
from flwr.supernode import cli, fleet_http_connection

_flowers_retries = fleet_http_connection.make_simple_http_retry_invoker


def patient_retries() -> Any:
    """Flower gives up on any error that mentions SSL, and on a proxy's.

    A TCP pass-through with nothing behind it yet, or one stalled handshake, causes those too.
    """
    retries = _flowers_retries()
    flower_gives_up = retries.should_giveup

    def gives_up(error: Exception) -> bool:
        if isinstance(error, httpx.TransportError):
            return "CERTIFICATE_VERIFY_FAILED" in str(error)
        return bool(flower_gives_up(error))

    retries.should_giveup = gives_up
    retries.recoverable_exceptions += (httpx.ProxyError,)
    return retries


def flower_supernode() -> None:
    fleet_http_connection.make_simple_http_retry_invoker = patient_retries
    cli.flower_supernode()
