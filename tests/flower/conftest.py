import signal
import sys

import pytest

from tests.flower.consortium import Consortium
from tests.flower.watching import PATIENCE


@pytest.fixture(scope="session")
def consortium(tmp_path_factory):
    return Consortium(tmp_path_factory.mktemp("consortium"))


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """Where Python keeps no bytecode, each of a dozen processes would compile all its imports."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A deadline for the waits inside the product and Flower, which a test cannot set."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test's time ran out"))
    # It repeats, since cleaning up after the failure may wait too.
    signal.setitimer(signal.ITIMER_REAL, 2 * PATIENCE, 20)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call
