"""Keys as each release wrote them. They were made for this test, and guard nothing."""

import datetime
import json
import shutil
from pathlib import Path

import pytest

from fedquantile.flower import certificates, keys


@pytest.mark.parametrize("version", [1, 2])
def test_stored_keys_still_open(version, tmp_path, monkeypatch):
    folder = Path(__file__).parents[1] / f"formats/v{version}/more"
    for name in ("coordinator-keys", "site-keys"):
        shutil.copytree(folder / name, tmp_path / name)
    for secret in tmp_path.glob("*/*.key"):
        secret.chmod(0o600)  # git does not keep this
    never = datetime.datetime.max.replace(tzinfo=datetime.UTC)
    monkeypatch.setattr(certificates, "expiry", lambda certificate: never)
    coordinator = keys.load_coordinator(tmp_path / "coordinator-keys")
    site = keys.load_site(tmp_path / "site-keys", "west")
    found = {"invitation": coordinator.invitation.fingerprint, "card": site.card.fingerprint}
    assert found == json.loads((folder / "expected.json").read_text())["fingerprints"]
    assert site.invitation == coordinator.invitation
