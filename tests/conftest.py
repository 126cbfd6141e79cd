import os

# Before NumPy loads: tests run in several processes, where more BLAS threads only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "agg")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_release_log(tmp_path_factory, monkeypatch):
    """No test reads or writes the log or the key of whoever runs it. The key is fixed."""
    home = tmp_path_factory.mktemp("home")
    (home / "site.key").write_text(32 * "5a" + "\n")
    monkeypatch.setenv("FEDQUANTILE_HOME", str(home))
