"""The coordinator's servers: a SuperLink on loopback, the proxy before it, and runs on them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import httpx

from fedquantile.flower import engine
from fedquantile.flower.environment import LiveError
from fedquantile.flower.keys import (
    AUTHORITY,
    SERVER_CERTIFICATE,
    SERVER_KEY,
    Card,
    CoordinatorKeys,
    join_address,
)
from fedquantile.flower.parcel import Absence, Sealed
from fedquantile.flower.processes import (
    POLL_SECONDS,
    Server,
    find_nginx,
    flower_command,
    free_port,
    start_proxy,
)

# Flower starts no run without an app. This one holds no code, and its components are labels:
# both ends run what they have installed.
APP = {
    "pyproject.toml": b"""
[project]
name = "fedquantile"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedquantile"
components.serverapp = "fedquantile.flower.coordinator:Coordinator"
components.clientapp = "fedquantile.flower.site:Site"
"""
}


class GridTransport:
    """Parcels to and from named sites, over one run's Grid."""

    def __init__(self, grid: Any, nodes: Mapping[str, int], servers: Sequence[Server]) -> None:
        self._grid = grid
        self._nodes = nodes
        self._servers = servers

    def online(self) -> set[str]:
        with self._watching():
            connected = set(self._grid.get_node_ids())
        return {site for site, node in self._nodes.items() if node in connected}

    def exchange(
        self, parcels: Mapping[str, Sealed], timeout: float
    ) -> dict[str, Sealed | Absence]:
        replies: dict[str, Sealed | Absence] = dict.fromkeys(parcels, Absence.TIMED_OUT)
        with self._watching():
            # One at a time: a call that holds every site's copy could be too large.
            pending = {self._push(site, parcel, timeout): site for site, parcel in parcels.items()}
        deadline, last_look = time.monotonic() + timeout, False
        while pending and not last_look:
            time.sleep(POLL_SECONDS)
            # One stalled upload can block a pull beyond the deadline; the others still count.
            last_look = time.monotonic() > deadline
            with self._watching():
                arrived = self._grid.pull_messages(list(pending))
            for reply in arrived:
                # Not by sender: the SuperLink itself answers for a node that has gone.
                if (site := pending.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    replies[site] = _parcel_of(reply)
        return replies

    def _push(self, site: str, parcel: Sealed, timeout: float) -> str:
        # The margin keeps a site's slow or fast clock from expiring the message.
        message = engine.Message(engine.wrap(parcel), self._nodes[site], "query", ttl=timeout + 900)
        accepted = list(self._grid.push_messages([message]))
        if not any(accepted):
            raise LiveError(f"The SuperLink refused a message for site {site!r}.")
        return str(accepted[0])

    @contextmanager
    def _watching(self) -> Iterator[None]:
        for server in self._servers:
            server.require_running()
        try:
            yield
        except (httpx.HTTPError, engine.RunNotRunningException):
            log = self._servers[0].log
            raise LiveError(f"The SuperLink no longer serves the run. Its log is {log}.") from None


class Hub:
    """Running servers that admit the sites of `cards`, and no others."""

    def __init__(self, keys: CoordinatorKeys, home: Path, cards: Sequence[Card]) -> None:
        nginx = find_nginx()
        self._certificate = keys.invitation.certificate.encode()
        with ExitStack() as stack:
            tasks = self._tasks = engine.Tasks(home, free_port(), self._certificate)
            self._link = stack.enter_context(closing(_start_superlink(keys, home, tasks)))
            # Closed first: the SuperLink does not stop while a connection is open.
            stack.callback(tasks.close)
            self._control = stack.enter_context(
                engine.ControlHttpClient.from_server_address(
                    tasks.address, False, self._certificate, []
                )
            )
            self._link.wait_for(self._answers)
            # Before the proxy starts: a site that is turned away does not try again.
            self._nodes = {card.site: self._register(card) for card in cards}
            listen = join_address(keys.listen, keys.invitation.port)
            proxy = start_proxy(nginx, home, listen=listen, superlink=tasks.address)
            self._proxy = stack.enter_context(closing(proxy))
            proxy.wait_for((home / "nginx.pid").exists)
            self._stack = stack.pop_all()

    @contextmanager
    def run(self, app: Mapping[str, bytes] = APP) -> Iterator[GridTransport]:
        """Start a Flower run, and do its server's part in this process."""
        self._control.StartRun(engine.control_pb2.StartRunRequest(fab=engine.bundle(app)))
        token = self._link.wait_for(lambda: self._tasks.acquire(engine.TaskType.SERVER_APP))
        grid = engine.HttpGrid(self._tasks.address, False, self._certificate, token=token)
        # By default it waits for ever for a SuperLink that has died.
        grid._retry_invoker.max_tries = 4
        with self._tasks.working_on(token) as client, closing(grid):
            task = client.PullTaskInput(engine.runtime_pb2.PullTaskInputRequest())
            engine.TaskIdentity.task_id = task.task_id
            engine.TaskIdentity.run_id = task.run.run_id
            engine.TaskIdentity.node_id = task.context.node_id
            grid.set_run(engine.run_from_proto(task.run))
            status = engine.SubStatus.FAILED
            try:
                yield GridTransport(grid, self._nodes, [self._link, self._proxy])
                status = engine.SubStatus.COMPLETED
            finally:
                engine.push_task_output(client, None, status, "")

    def close(self) -> None:
        self._stack.close()

    def _answers(self) -> bool:
        try:
            self._control.ListNodes(engine.control_pb2.ListNodesRequest())
        except httpx.TransportError:
            return False
        return True

    def _register(self, card: Card) -> int:
        request = engine.control_pb2.RegisterNodeRequest(public_key=card.public_key.encode())
        return int(self._control.RegisterNode(request).node_id)


def _start_superlink(keys: CoordinatorKeys, home: Path, tasks: engine.Tasks) -> Server:
    command = [
        *flower_command("superlink"),
        *tasks.flags,
        *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        *("--ssl-ca-certfile", str(keys.folder / AUTHORITY)),
        *("--ssl-certfile", str(keys.folder / SERVER_CERTIFICATE)),
        *("--ssl-keyfile", str(keys.folder / SERVER_KEY)),
    ]
    return Server("The SuperLink", command, home / "superlink.log")


def _parcel_of(reply: Any) -> Sealed | Absence:
    """The text of an error is never read: a node that runs other software could put anything."""
    if not reply.has_error():
        return engine.unwrap(reply)
    gone = (engine.ErrorCode.NODE_UNAVAILABLE, engine.ErrorCode.MESSAGE_UNAVAILABLE)
    return Absence.DISCONNECTED if reply.error.code in gone else Absence.FAILED
