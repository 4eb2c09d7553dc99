"""Each function takes contiguous arrays in the machine's byte order, and checks only their size."""

from .._arrays.spec import Array

_Bins = tuple[int, int, list[int], int, int]

def choose(widest: bool, /) -> str:
    """Use the widest vector instructions at hand, or else the plain ones. Gives their name."""

def spread(
    values: Array, type: int, /
) -> tuple[int, int, int, float, float, bytes, float | bytes, bytes, bytes]:
    """Of up to 2**22 floats: NaN, Inf, zeros, the ends, the two sums, and the buckets' starts and
    counts. `struct spread` in passes.h says how they are stored."""

def patterns(values: Array, /) -> bytes:
    """Of up to 2**22 values of two bytes: how often each pattern occurs, as 65,536 uint32."""

def gap(
    a: Array, a_type: int, b: Array, b_type: int, atol: float, rtol: float, /
) -> tuple[int, int, float, float, float, float, float] | None:
    """The counts of unequal and of differing values, the largest gap, and the four inner products.
    None if a value is not finite."""

def histogram(starts: Array, ranks: Array | None, bits: int, finest: int, /) -> _Bins | None:
    """The histogram of a sketch, given the running sum of its counts. None for extreme values."""

def figures(
    ascending: Array, /
) -> tuple[int, int, int, float, float, float, float, float, _Bins] | None:
    """The fields of a record, for up to 2,048 float32 or float64. None for extreme values."""

def joined(
    starts: Array, counts: Array | None, most_buckets: int, shift: int, most_shift: int, /
) -> tuple[bytes, bytes, int]:
    """Of ascending float64 and their counts: the buckets' starts and counts, and the shift."""

def pooled(values: Array, width: int, by: tuple[int, int], skipped: tuple[int, int], /) -> bytes:
    """For the cells of a matrix of float32: tables of the least, the greatest and the sum."""
