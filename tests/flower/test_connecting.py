"""A site whose way to the coordinator is not clear, with real servers on 127.0.0.1."""

import os
import socket
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from fedquantile.flower import environment
from tests.flower.commands import site_command
from tests.flower.consortium import Consortium
from tests.flower.watching import PATIENCE, until

FAST_CLOCK = """
from fedquantile.flower import node
*start, code = node.flower_command("supernode")
ahead = (
    "import datetime, flwr.supernode.node_auth_http_interceptor as a; now = a.now; "
    "a.now = lambda: now() + datetime.timedelta(seconds=60); "
)
node.flower_command = lambda program: [*start, ahead + code]
"""


@pytest.fixture
def stack():
    with mock.patch.dict(os.environ), ExitStack() as stack:
        yield stack


def start_hub(consortium):
    home = environment.prepare(consortium.hub.folder)
    from fedquantile.flower.hub import Hub

    return closing(Hub(consortium.hub, home, consortium.cards))


def test_a_site_waits_behind_a_pass_through_and_a_fast_clock_is_named(tmp_path, stack):
    consortium = Consortium(tmp_path)
    # With nothing behind it yet, a pass-through takes the call and hangs up.
    with socket.create_server(("127.0.0.1", consortium.hub.invitation.port)) as relay:
        relay.settimeout(PATIENCE)
        north = stack.enter_context(closing(site_command(tmp_path, "north")))
        for _ in range(2):
            with relay.accept()[0] as call:
                call.settimeout(PATIENCE)
                call.recv(65536)
    stack.enter_context(start_hub(consortium))
    south = stack.enter_context(closing(site_command(tmp_path, "south", before=FAST_CLOCK)))
    until(lambda: "Connected." in north.output or not north.running)
    assert north.running, north.output
    assert south.status() == 1
    assert "Check this machine's clock" in south.output


def test_only_a_false_certificate_ends_the_retries(stack):
    environment.switch_off_services()
    import httpx

    from fedquantile.flower.supernode import patient_retries

    retries = patient_retries()
    retries.wait_function = lambda seconds: None
    passing = [
        httpx.ConnectTimeout("_ssl.c:989: The handshake operation timed out"),
        httpx.ProxyError("503 Service Unavailable"),
    ]
    assert retries.invoke(mock.Mock(side_effect=[*passing, "answer"])) == "answer"
    false = httpx.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed")
    with pytest.raises(httpx.ConnectError):
        retries.invoke(mock.Mock(side_effect=[false, "answer"]))
