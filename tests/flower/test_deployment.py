"""Faults and guards, on one deployment: a real SuperLink, nginx and SuperNodes on 127.0.0.1.

The coordinator's own part runs in this process, so that a fault can be placed in a given round.
"""

import http.client
import os
import signal
import ssl
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.errors import SourceWarning
from fedquantile.flower import environment
from fedquantile.flower.coordinator import Coordinator, Plan
from fedquantile.flower.parcel import Absence, Sealed, unseal
from tests.flower.commands import site_command
from tests.flower.consortium import MARKER, SITES, STUDY, Consortium, logged
from tests.flower.watching import PATIENCE, processes_naming, until

FAULTY = f"""
from fedquantile.steps import personalizing
def fail(*arguments, **settings):
    raise ValueError("no good: {MARKER}")
personalizing.personalize = fail
"""
FOREIGN_PROJECT = b"""
[project]
name = "foreign"
version = "1.0.0"

[tool.flwr.app]
publisher = "someone"
components.serverapp = "foreign:app"
components.clientapp = "foreign:app"
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Site south raises when it personalizes. The stranger has north's name, and another key."""
    consortium = Consortium(folder := tmp_path_factory.mktemp("deployment"))
    consortium.join("north", "stranger")
    with mock.patch.dict(os.environ), ExitStack() as stack:
        home = environment.prepare(consortium.hub.folder)
        from fedquantile.flower.hub import Hub

        hub = stack.enter_context(closing(Hub(consortium.hub, home, consortium.cards)))
        commands = {
            "north": site_command(folder, "north"),
            "south": site_command(folder, "south", before=FAULTY),
            "west": site_command(folder, "west"),
            "stranger": site_command(folder, "north", keys="stranger"),
        }
        for command in commands.values():
            stack.callback(command.close)
        yield SimpleNamespace(consortium=consortium, folder=folder, hub=hub, commands=commands)
    assert not processes_naming(folder)


def status_of(deployment, path, method="POST", headers=None, port=None):
    """The path is sent exactly as it is written."""
    invitation = deployment.consortium.hub.invitation
    context = ssl.create_default_context(cadata=invitation.certificate)
    address = "127.0.0.1", port or invitation.port
    connection = http.client.HTTPSConnection(*address, timeout=PATIENCE, context=context)
    with closing(connection):
        kind = {"Content-Type": "application/protobuf"}
        connection.request(method, path, b"", kind | (headers or {}))
        return connection.getresponse().status


def superlink_log(deployment):
    return (deployment.folder / "hub/flower/superlink.log").read_text()


def test_the_control_api_is_open_on_loopback_which_is_why_there_is_a_proxy(deployment):
    port = int(deployment.hub._tasks.address.rpartition(":")[2])
    assert status_of(deployment, "/v1/control/list-federations", port=port) == 200


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/list-runs",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/v1/fleet/..%2fcontrol/list-runs",
        "/v1/fleet/%252e%252e/control/list-runs",
        "/v1/fleet/..;/control/list-runs",
        "/v1/fleet/get-run/../../control/list-runs",
        "/v1/control/list-runs/../../fleet/get-run",
        "/v1/control/list-runs?/v1/fleet/get-run",
        "/v1/control/list-runs#/../../fleet/get-run",
        "/v1/fleet/get-run?/v1/control/list-runs",
        "/v1/fleet/get-run%0d%0a/v1/control/list-runs",
        "//v1/control/list-runs",
        "https://127.0.0.1/v1/control/list-runs",
    ],
)
def test_no_spelling_of_a_control_path_passes_the_proxy(deployment, path):
    assert status_of(deployment, path) == 404
    assert "list-runs" not in superlink_log(deployment)


def test_of_all_the_superlinks_routes_only_the_fleets_pass_and_those_need_a_key(deployment):
    from fastapi.routing import iter_route_contexts
    from flwr.superlink.main import create_app

    paths = {route.path for route in iter_route_contexts(create_app().routes)}
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task", "/docs"} < paths
    statuses = {path: status_of(deployment, path) for path in paths}
    passing = {path: status for path, status in statuses.items() if status != 404}
    fleet = {path for path in paths if path.startswith("/v1/fleet/") and "register" not in path}
    assert passing == dict.fromkeys(fleet, 401)
    assert status_of(deployment, "/v1/fleet/get-run", method="GET") == 404


def test_headers_cannot_redirect_a_fleet_call_or_skip_its_authentication(deployment):
    control = "/v1/control/list-runs"
    for headers in ({"X-Original-URL": control}, {"Host": "localhost?"}, {"Host": f"a{control}"}):
        assert status_of(deployment, "/v1/fleet/get-run", headers=headers) in (400, 401)
    assert "list-runs" not in superlink_log(deployment)


def test_the_proxy_speaks_only_tls(deployment):
    port = deployment.consortium.hub.invitation.port
    with closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
        connection.request("POST", "/v1/fleet/get-run")
        assert connection.getresponse().status == 400


def test_an_unregistered_key_is_refused_even_under_an_invited_name(deployment):
    stranger = deployment.commands["stranger"]
    assert stranger.status() == 1
    assert "does not accept this site's key" in stranger.output
    assert not logged(deployment.folder / "stranger.home" / "releases.jsonl")


@pytest.fixture(scope="module")
def foreign_run(deployment):
    """The replies to an app whose module would leave a trace if it were so much as imported."""
    code = f"open({str(deployment.folder / 'trace')!r}, 'w').close()"
    app = {"pyproject.toml": FOREIGN_PROJECT, "foreign.py": code.encode()}
    sites = [deployment.commands[site] for site in SITES]
    with deployment.hub.run(app) as transport:
        until(lambda: transport.online() == set(SITES) or not all(s.running for s in sites))
        assert all(site.running for site in sites), [site.output for site in sites]
        return transport.exchange(dict.fromkeys(SITES, Sealed()), PATIENCE)


def test_a_foreign_apps_code_is_neither_run_nor_installed(deployment, foreign_run):
    for card in deployment.consortium.cards:
        assert unseal(foreign_run[card.site], card.public_key).refusal is Absence.UNKNOWN_REQUEST
    assert "/v1/fleet/get-fab" in superlink_log(deployment)  # the app did reach the nodes
    assert not (deployment.folder / "trace").exists()
    assert not list(deployment.folder.rglob("foreign*"))


class Killing:
    """The real transport, which kills west's SuperNode outright before its second round."""

    def __init__(self, transport, folder):
        self.online = transport.online
        self.received = []
        self._transport = transport
        self._folder = folder

    def exchange(self, parcels, timeout):
        parcels, replies = dict(parcels), {}
        if len(self.received) == 2:
            found = processes_naming(self._folder / "west").items()
            (node,) = [pid for pid, line in found if "guard.py" not in line]
            os.kill(node, signal.SIGKILL)
        if len(self.received) >= 2 and "west" in parcels:
            # A short wait for the dead node only, so that a busy machine loses no other.
            replies = self._transport.exchange({"west": parcels.pop("west")}, 1)
        self.received.append(replies | self._transport.exchange(parcels, PATIENCE))
        return self.received[-1]


@pytest.fixture(scope="module")
def study(deployment, foreign_run):
    said, plan = [], Plan(STUDY, deployment.folder / "out", {"method": "iterative"})
    with deployment.hub.run() as real, pytest.warns(SourceWarning, match="west"):
        transport = Killing(real, deployment.folder)
        Coordinator(deployment.consortium.session(transport, said, quorum=1), plan).run(PATIENCE)
    took_part = pd.read_csv(plan.folder / "participation.csv").set_index(["site", "stage"])
    return SimpleNamespace(said=said, received=transport.received, took_part=took_part)


def test_a_node_killed_in_mid_run_is_named_and_the_rounds_go_on(deployment, study):
    assert "Coefficients, round 1: 3 of 3 sites answered." in study.said
    assert "Coefficients, round 2: 2 of 3 sites answered." in study.said
    assert study.took_part["reason"]["west", "Coefficients"] == "did not answer in time"
    model = fq.load(deployment.folder / "out" / "model.json")
    assert (model.sites_, list(model.sites_left_out_)) == (("north", "south"), ["west"])
    statuses = {site: deployment.commands[site].status() for site in SITES}
    assert statuses == {"north": 0, "south": 1, "west": 1}


def test_a_marker_in_a_sites_exception_does_not_reach_the_coordinator(deployment, study):
    assert MARKER in deployment.commands["south"].output
    assert study.took_part["reason"]["south", "Predictors"] == Absence.FAILED.meaning
    assert MARKER not in repr([study.received, study.said])
    # Nor was it handed to the site's own SuperNode.
    folders = [deployment.folder / name for name in ("hub", "out", "south")]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert {"superlink.log", "supernode.log", "model.json"} < {path.name for path in files}
    assert not [path for path in files if MARKER.encode() in path.read_bytes()]
