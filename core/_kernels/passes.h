/* The passes. None touches Python, so all run without the GIL. No `char` pointer need be aligned. */

#include <stddef.h>
#include <stdint.h>

enum type { FLOAT32, BFLOAT16, FLOAT16 };
enum { BUCKETS = 1 << 14, PATTERNS = 1 << 16, SUM_BYTES = 80, MOST_BINS = 48, MOST_VALUES = 1 << 22 };

/* Uses the widest vector instructions that the processor has, or else the plain ones. Gives their name. */
const char *choose_loops(int widest);

/* What block_summary.py's `Summary` holds. The exact sums are signed little-endian integers. */
struct spread {
    int64_t nan, inf, zeros;
    double low, high, squares;
    uint8_t total[SUM_BYTES], exact_squares[SUM_BYTES]; /* in units of 2^-149, and of its square */
    size_t used;
    double starts[PATTERNS];
    int64_t counts[PATTERNS];
    union {
        uint64_t buckets[BUCKETS];
        struct { uint32_t table[PATTERNS]; uint16_t patterns[PATTERNS]; };
    } scratch;
};
/* Of float32: the coarsest sketch, and `squares`. */
void spread_of_singles(const char *data, size_t n, struct spread *out);
/* Of floats of two bytes: the exact sketch, and `exact_squares`. */
void spread_of_halves(const char *data, enum type type, size_t n, struct spread *out);

/* How often each pattern of two bytes occurs. `counts` has 65,536 zeros. */
void count_patterns(const char *data, size_t n, uint32_t *counts);

/* What array_distance.py's `_Distance` holds. Its sums are not finite if a value is not. */
struct gap {
    double atol, rtol, aa, bb, ab, dd, largest;
    int64_t unequal, differing;
};
void gap_between(const char *a, enum type a_type, const char *b, enum type b_type, size_t n, struct gap *out);

/* A `Sketch` that is not empty. `ranks` has the running sum of its counts, or is NULL if each is one. */
struct sketch {
    const double *starts;
    const int64_t *ranks;
    size_t n;
    int bits, finest;
};
struct histogram {
    int64_t first, below, above, counts[MOST_BINS];
    int power, bins;
};
/* As `histogram` in histogram_sketch.py, which explains it. Gives 0 for extreme values. */
int histogram_of(const struct sketch *of, struct histogram *out);

/* The final figures of ascending values with NaNs last. Gives 0 for those that need more care. */
struct figures {
    int64_t nan, inf, zeros;
    double low, high, mean, std, l2;
    struct histogram histogram;
};
int figures_of(const double *values, size_t n, struct figures *out);

/* Ascending float64, each with a count in int64 unless `counts` is NULL, to be joined into buckets. */
struct joining {
    const char *starts, *counts;
    size_t n, most_buckets;
    int shift, most_shift; /* the low bits to drop: at least, and at most */
};
/* As `compact` in histogram_sketch.py. Sets `shift`, and gives the number of buckets. Each output has room for `n`. */
size_t join_buckets(struct joining *how, double *starts, int64_t *counts);

/* A matrix of float32 cut into cells of `by` rows and columns, whose first lack `skipped` of them. */
struct pooling {
    size_t shape[2], by[2], skipped[2], cells[2];
};
/* The least, the greatest and the sum of each cell, one table after another. Gives 0 if memory runs out. */
int pool(const char *data, const struct pooling *how, double *out);
