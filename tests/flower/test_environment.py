import os
import subprocess
import sys
from importlib import metadata

import pytest

from fedquantile.errors import MissingExtraError
from fedquantile.flower import environment
from fedquantile.flower import processes as proxy
from fedquantile.flower.environment import LiveError

SHOW = """
import os, sys
from pathlib import Path
from fedquantile.flower import environment
environment.prepare(Path(sys.argv[1]))
from fedquantile.flower import engine
from flwr.supercore import telemetry, utils
print(telemetry.FLWR_TELEMETRY_ENABLED, utils.get_flwr_home(), os.environ["no_proxy"], sep="\\n")
print(*sorted(name for name in os.environ if name.startswith("FLWR_")))
"""


def test_inherited_settings_cannot_turn_flowers_services_on(tmp_path):
    inherited = {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_INTERNAL_GRPC_CONTROL_API": "1"}
    shown = subprocess.check_output(
        [sys.executable, "-c", SHOW, tmp_path],
        env=os.environ | inherited | {"no_proxy": "intranet"},
        text=True,
    )
    assert shown.splitlines() == [
        "0",
        str(tmp_path.resolve() / "flower"),
        "intranet,127.0.0.1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION FLWR_DISABLE_UPDATE_CHECK FLWR_HOME "
        "FLWR_TELEMETRY_ENABLED",
    ]
    assert (tmp_path / "flower" / "config.toml").read_text() == "[superlink]\n"


def test_another_release_of_flower_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "1.420.0")
    with pytest.raises(MissingExtraError, match=r"1\.420\.0 is installed.*'flower' extra"):
        environment.require_flower()


def test_there_is_no_coordinator_without_the_proxy(monkeypatch):
    monkeypatch.setattr(proxy.shutil, "which", lambda name, path: None)
    with pytest.raises(LiveError, match="needs nginx"):
        proxy.find_nginx()
