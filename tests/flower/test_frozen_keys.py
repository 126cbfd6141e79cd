"""Keys as the first release wrote them. They were made for this test, and guard nothing."""

import datetime
import json
import shutil
from pathlib import Path

from fedquantile.flower import certificates, keys

MORE = Path(__file__).parents[1] / "formats/v1/more"


def test_keys_of_format_1_still_open(tmp_path, monkeypatch):
    for name in ("coordinator-keys", "site-keys"):
        shutil.copytree(MORE / name, tmp_path / name)
    for secret in tmp_path.glob("*/*.key"):
        secret.chmod(0o600)  # git does not keep this
    never = datetime.datetime.max.replace(tzinfo=datetime.UTC)
    monkeypatch.setattr(certificates, "expiry", lambda certificate: never)
    coordinator = keys.load_coordinator(tmp_path / "coordinator-keys")
    site = keys.load_site(tmp_path / "site-keys", "west")
    found = {"invitation": coordinator.invitation.fingerprint, "card": site.card.fingerprint}
    assert found == json.loads((MORE / "expected.json").read_text())["fingerprints"]
    assert site.invitation == coordinator.invitation
