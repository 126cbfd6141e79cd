import pytest

from fedquantile.data.reading.files import read_table
from fedquantile.data.reading.raw import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Save text or bytes, and read them as a table."""

    def read(content, expect=(), known=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, expect=expect, known=known, options=ReadOptions(**options))

    return read
