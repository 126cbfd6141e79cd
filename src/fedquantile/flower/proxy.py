"""nginx in front of the SuperLink, so that sites cannot reach its control API."""

import os
import shutil
from importlib import resources
from pathlib import Path

from fedquantile.disclosure import codec
from fedquantile.files import write_atomic
from fedquantile.flower.errors import LiveError
from fedquantile.flower.processes import Server


def find_nginx() -> str:
    # Debian puts it in a folder that is on root's path only.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
    nginx = shutil.which("nginx", path=path)
    if nginx is None:
        raise LiveError(
            "The coordinator needs nginx, which keeps sites away from Flower's control API. "
            "Install it, as with: apt-get install nginx"
        )
    return nginx


def start_proxy(nginx: str, home: Path, *, listen: str, superlink: str) -> Server:
    """Start nginx, as this user and apart from any other nginx on the machine."""
    text = resources.files(__package__).joinpath("nginx.conf").read_text(encoding="utf-8")
    # The margin is for the envelope around the largest message.
    values = {"listen": listen, "superlink": superlink, "max_bytes": codec.MAX_BYTES + 2**20}
    for name, value in values.items():
        text = text.replace(f"{{{{{name}}}}}", str(value))
    configuration = home / "nginx.conf"
    write_atomic(configuration, text.encode())
    (home / "nginx.pid").unlink(missing_ok=True)
    command = [nginx, "-e", "stderr", "-p", str(home), "-c", str(configuration)]
    return Server(f"The proxy (nginx on {listen})", command, home / "nginx.log")
