import pytest

from tests.flower.consortium import Consortium


@pytest.fixture(scope="session")
def consortium(tmp_path_factory):
    return Consortium(tmp_path_factory.mktemp("consortium"))
