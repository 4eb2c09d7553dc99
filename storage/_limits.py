"""The limits on what a file may hold, in any format. docs/safety.md lists them."""

from ..core._tree.branch import MAX_DEPTH
from ._errors import Refusal

MAX_BYTES = 256 << 20
MAX_MANIFEST = 512 << 20
"""A manifest of ours has room for `MAX_ARRAYS` arrays whose paths have 100 characters."""
MAX_ITEMS = 32_000_000
MAX_ARRAYS = 1_000_000
MAX_RATIO = 1100
"""No chunk unpacks to more than this many times its stored size. Deflate's best is 1032."""
_SLACK = 256 << 20
"""The bytes that any file may declare, however small it is: zeros take almost no room."""


def require_proportion(declared: int, stored: int) -> None:
    """Refuse a file whose arrays would take far more memory than it has bytes."""
    if declared > stored * MAX_RATIO + _SLACK:
        raise Refusal(
            f"declares {declared:,} bytes but stores {stored:,}, past the limit of "
            f"{MAX_RATIO:,} times its size plus {_SLACK >> 20} MiB."
        )


def require_count(count: int) -> None:
    if count > MAX_ARRAYS:
        raise Refusal(f"has more than the limit of {MAX_ARRAYS:,} entries.")


def require_depth(levels: int) -> None:
    if levels >= MAX_DEPTH:
        raise Refusal(f"is nested deeper than the limit of {MAX_DEPTH} levels.")
