"""The commands that run a study over a network: `setup`, `site` and `coordinate`."""

from pathlib import Path
from typing import Annotated

import typer

from fedquantile.errors import InputError

app = typer.Typer(
    help="Run a study over a network, on Flower. Needs the 'flower' extra.",
    rich_markup_mode=None,
)

_PORT = 9443


@app.command()
def setup(
    folder: Annotated[Path, typer.Argument(help="A new folder for the keys.")],
    host: Annotated[
        str | None,
        typer.Option(help="Coordinator: the name or address that sites dial [default: 127.0.0.1]."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help=f"Coordinator: the port they dial [default: {_PORT}].")
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(help="Coordinator: the interface, 0.0.0.0 for all [default: 127.0.0.1]."),
    ] = None,
    site: Annotated[str | None, typer.Option(help="Site: its name.")] = None,
    invitation: Annotated[
        Path | None, typer.Option(help="Site: the coordinator's invitation.json.")
    ] = None,
) -> None:
    """Make keys, certificates and configuration: the coordinator's, or with --site a site's."""
    from fedquantile.cli.terminal import complain, say
    from fedquantile.flower.environment import LOOPBACK, require_flower

    require_flower()
    from fedquantile.flower import keys

    if site is None and invitation is None:
        port = _PORT if port is None else port
        hub = keys.set_up_coordinator(
            folder, host=host or LOOPBACK, port=port, listen=listen or LOOPBACK
        )
        say(f"Send {folder / keys.INVITATION} to every site. It holds no secret.")
        say(f"Its fingerprint, to confirm by another channel: {hub.invitation.fingerprint}")
        if listen is None and host not in (None, LOOPBACK, "localhost"):
            complain(
                "warning",
                f"The coordinator will listen on {LOOPBACK} only. For other machines to reach it, "
                f"write 0.0.0.0 in {folder / keys.LISTEN}.",
            )
        return
    if site is None or invitation is None or (host, port, listen) != (None, None, None):
        raise InputError("A site gives --site and --invitation, and no --host, --port or --listen.")
    own = keys.set_up_site(folder, site=site, invitation=invitation)
    say(f"The invitation is to {own.invitation.address}, fingerprint {own.invitation.fingerprint}")
    say(f"Send {folder / keys.CARD} to the coordinator. It holds no secret.")
    say(f"Its fingerprint, to confirm by another channel: {own.card.fingerprint}")
