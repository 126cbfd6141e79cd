import pytest

from fedquantile.tables.readers.cells import ReadOptions
from fedquantile.tables.readers.files import read_table


@pytest.fixture
def read(tmp_path):
    """Save text or bytes, and read them as a table."""

    def read(content, expect=(), known=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, expect=expect, known=known, options=ReadOptions(**options))

    return read
