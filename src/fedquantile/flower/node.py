"""A site's SuperNode, and the worker that answers its messages with installed code only."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import httpx

from fedquantile.flower import engine
from fedquantile.flower.environment import LiveError
from fedquantile.flower.keys import AUTHORITY, SITE_KEY, SiteKeys
from fedquantile.flower.parcel import Sealed
from fedquantile.flower.processes import POLL_SECONDS, Server, flower_command, free_port

_CONNECTED = "SuperNode ID:"

# A SuperNode that cannot connect says why only in its log, and may still exit with status 0.
_CAUSES = {
    "Failed to activate SuperNode": (
        "does not accept this site's key. Ask whether it lists this site's card; "
        "if the site was killed less than a minute ago, or is running already, wait"
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "has another certificate than its invitation names. Ask for its present invitation"
    ),
}
# A SuperNode whose signature is refused interrupts itself, at any time, and says only this.
_REFUSED = "terminated gracefully"


def serve(
    keys: SiteKeys,
    home: Path,
    handle: Callable[[Sealed], Sealed],
    *,
    done: Callable[[], bool],
    wait: float,
    progress: Callable[[str], None],
) -> None:
    """Pass each parcel to `handle` until `done`. Give up after `wait` seconds out of reach."""
    with ExitStack() as stack:
        tasks = stack.enter_context(closing(engine.Tasks(home, free_port())))
        command = [
            *flower_command("supernode"),
            *tasks.flags,
            *("--superlink", keys.invitation.address, "--max-wait-time", str(wait)),
            *("--root-certificates", str(keys.folder / AUTHORITY)),
            *("--auth-supernode-private-key", str(keys.folder / SITE_KEY)),
        ]
        node = stack.enter_context(
            closing(Server("The SuperNode", command, home / "supernode.log"))
        )
        progress(f"Connecting to the coordinator at {keys.invitation.address}.")
        connected = False
        while not done():
            if not connected and _CONNECTED in node.log.read_text(errors="replace"):
                connected = True
                progress("Connected. Waiting for the study to start.")
            if not node.running:
                raise _why_stopped(node, keys.invitation.address, connected)
            # Tasks of both types must be taken, or the SuperNode waits for ever for a reply.
            if token := tasks.acquire(engine.TaskType.CLIENT_APP, engine.TaskType.AGENT_APP):
                # If the SuperNode withdraws the task or stops, the coordinator counts us absent.
                with suppress(httpx.HTTPError), tasks.working_on(token) as client:
                    _answer(client, handle, done)
            else:
                time.sleep(POLL_SECONDS)


def _answer(client: Any, handle: Callable[[Sealed], Sealed], done: Callable[[], bool]) -> None:
    # The app that comes with the task is dropped here: never written, installed or imported.
    message, context, _run, _app = engine.pull_task_input(client)
    reply = handle(engine.unwrap(message))
    # Leaving answers the farewell. A reply cut off by our leaving would stall the coordinator.
    if not done():
        engine.push_message(client, engine.Message(engine.wrap(reply), reply_to=message), context)
        engine.push_task_output(client, None, engine.SubStatus.COMPLETED, "")


def _why_stopped(node: Server, address: str, connected: bool) -> LiveError:
    log = node.log.read_text(errors="replace")
    if _REFUSED in log:
        text = (
            f"The coordinator at {address} did not accept this site's signature. Check this "
            "machine's clock, which may be at most 5 s fast, and start again"
        )
    elif connected:
        text = f"The connection to {address} ended before the study did"
    else:
        causes = (cause for sign, cause in _CAUSES.items() if sign in log)
        text = f"The coordinator at {address} {next(causes, 'could not be reached (--wait)')}"
    return LiveError(f"{text}. The SuperNode's log is {node.log}.")
