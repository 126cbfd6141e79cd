"""The limits on tables and studies. Each is checked before the work that it would make long."""

from fedquantile.errors import InputError

MAX_LINE_BYTES = 4_000_000
MAX_TABLE_COLUMNS = 50_000
MAX_DRAFT_COLUMNS = 2_000  # that a draft considers; it leaves many out
MAX_TERMS = 1_000  # numeric columns plus levels
MAX_QUANTILES = 199
MAX_JOINT_COEFFICIENTS = 1_500  # of one table's censored fit, over all its quantiles
LARGEST_VALUE = 1e45  # its square must fit in a message
MAX_MODELS = 50
MAX_MISSING_CODES = 1_000
MAX_KEY_PARTS = 32  # of a dotted key in a TOML file
MAX_FORMULA_LENGTH = 10_000
# Real tables shrink up to 30-fold when packed. Small files may shrink by any factor.
MAX_UNPACKING = 200
ALWAYS_UNPACKED_BYTES = 50_000_000


def require_at_most(count: int, most: int, owner: str, what: str, remedy: str) -> None:
    """Refuse an `owner` that has more than `most` of `what`."""
    if count > most:
        raise InputError(f"{owner} has {count:,} {what}, over the limit of {most:,}. {remedy}")


def require_few_columns(count: int, source: str) -> None:
    require_at_most(count, MAX_TABLE_COLUMNS, source, "columns", "Export those that you need.")


def require_few_terms(count: int, owner: str) -> None:
    what = "terms (numeric columns plus levels)"
    require_at_most(count, MAX_TERMS, owner, what, "Use fewer columns, or merge levels.")


def require_few_codes(count: int) -> None:
    require_at_most(count, MAX_MISSING_CODES, "missing_codes", "codes", "List those that occur.")


def require_honest_packing(unpacked: int, packed: int, source: str) -> None:
    """Refuse a small file that would fill the memory."""
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKING * packed):
        raise InputError(
            f"{source} unpacks to more than {MAX_UNPACKING} times its size, which is the limit. "
            "If it is the right file, save it as plain CSV."
        )
