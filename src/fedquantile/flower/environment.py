"""The settings under which Flower contacts no hosted service, and why a live study stops."""

import os
from importlib import metadata
from pathlib import Path

from fedquantile.errors import FedQuantileError, InputError, MissingExtraError
from fedquantile.files import write_atomic

FLOWER_RELEASE = "1.42"
LOOPBACK = "127.0.0.1"

_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def require_flower() -> None:
    """Refuse to go on without the one release of Flower whose private interfaces we use."""
    try:
        installed = metadata.version("flwr")
    except metadata.PackageNotFoundError:
        raise MissingExtraError.naming("flower", "A live study") from None
    if not installed.startswith(f"{FLOWER_RELEASE}."):
        purpose = f"Flower {installed} is installed, not {FLOWER_RELEASE}. A live study"
        raise MissingExtraError.naming("flower", purpose)


def switch_off_services() -> None:
    """Set this process's environment, and so its children's. Flower reads it on import."""
    # Some inherited FLWR_ variables open further ports, on every interface.
    for name in [name for name in os.environ if name.startswith("FLWR_") and name != "FLWR_HOME"]:
        del os.environ[name]
    os.environ.update(_SWITCHES)
    # An institution's web proxy must not be handed the calls between our own processes.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if direct != "*" and LOOPBACK not in direct.split(","):
        os.environ["no_proxy"] = f"{direct},{LOOPBACK}".lstrip(",")


def prepare(keys: Path) -> Path:
    """Call before importing Flower. Returns its home, which also takes the processes' logs."""
    if os.name != "posix":
        raise InputError("A live study runs on Linux or macOS. On Windows, use WSL or the files.")
    home = keys.resolve() / "flower"
    try:
        home.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write in {keys}: {error.strerror}. Check the folder.") from None
    # Where this file is absent, Flower writes one that names its hosted service.
    write_atomic(home / "config.toml", b"[superlink]\n")
    switch_off_services()
    os.environ["FLWR_HOME"] = str(home)
    return home


class LiveError(FedQuantileError):
    """A process, a connection or the other side failed."""


class QuorumError(LiveError):
    """Too few sites remain."""
