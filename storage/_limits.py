"""The limits on what a file may hold, in any format. docs/safety.md lists them."""

MAX_BYTES = 256 << 20
MAX_ITEMS = 32_000_000
MAX_ARRAYS = 1_000_000
MAX_RATIO = 1100
"""No chunk unpacks to more than this many times its stored size. Deflate's best is 1032."""
