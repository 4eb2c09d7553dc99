#include "passes.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A chunk stays in the nearest cache, so that memory is read once however many loops go over it. */
enum { CHUNK = 1024, LANES = 16, LOW_BITS = 18, LOW_MASK = (1 << LOW_BITS) - 1, COUNT_SHIFT = 40 };
/* One addition counts a value and sums its low bits, and those sums make the total exact. */
#define ONE_MORE ((uint64_t)1 << COUNT_SHIFT)

#ifdef __GNUC__
#define PREFETCH(at, ahead) __builtin_prefetch((const void *)((uintptr_t)(at) + (ahead)))
#else
#define PREFETCH(at, ahead) ((void)0)
#endif

static inline uint16_t load16(const char *at) { uint16_t x; memcpy(&x, at, 2); return x; }
static inline uint32_t load32(const char *at) { uint32_t x; memcpy(&x, at, 4); return x; }
static inline uint64_t load64(const char *at) { uint64_t x; memcpy(&x, at, 8); return x; }
static inline float float_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static inline int chunk_at(size_t start, size_t n) { return n - start < CHUNK ? (int)(n - start) : CHUNK; }

struct survey {
    int32_t low, high; /* integers in the order of the floats */
    int zeros;
    double squares;
    uint32_t buckets[CHUNK];
    uint64_t terms[CHUNK];
};

struct loops {
    void (*widen)(const char *, enum type, int, float *);
    void (*survey)(const char *, int, struct survey *);
    void (*compare)(const float *, const float *, int, struct gap *);
    void (*fold)(const char *, size_t, float *, float *, double *);
};

#define NAME(x) plain_##x
#define TARGET
#include "loops.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_AVX2
#undef NAME
#undef TARGET
#define NAME(x) avx2_##x
#define TARGET __attribute__((target("avx2,fma")))
#include "loops.h"
#endif

static const struct loops *loops = &plain_loops;

const char *choose_loops(int widest) {
    loops = &plain_loops;
#ifdef HAS_AVX2
    if (widest && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        loops = &avx2_loops;
        return "AVX2";
    }
#endif
    (void)widest;
    return "baseline";
}

static float of_rank(int32_t rank) { return float_of((uint32_t)rank ^ (rank < 0 ? 0x7fffffffu : 0)); }

/* Surveys the finite values of a chunk, counts the others, and gives the number of the finite. */
static int survey_finite(const char *data, int n, struct survey *found, struct spread *out) {
    loops->survey(data, n, found);
    if (isfinite(found->squares)) return n;
    uint32_t kept[CHUNK];
    int count = 0;
    for (int i = 0; i < n; i++) {
        uint32_t bits = load32(data + 4 * i), size = bits & 0x7fffffff;
        out->nan += size > 0x7f800000, out->inf += size == 0x7f800000;
        if (size < 0x7f800000) kept[count++] = bits;
    }
    if (count) loops->survey((const char *)kept, count, found);
    return count;
}

/* From the table: the buckets in ascending order, and the sum of all their values. */
static void list_buckets(struct spread *out) {
    int64_t sums[8 * TOTAL_BYTES] = {0}, carry = 0;
    for (uint32_t i = 0; i < BUCKETS; i++) {
        uint32_t is_negative = i < BUCKETS / 2, bucket = is_negative ? BUCKETS - 1 - i : i - BUCKETS / 2;
        if (!out->table[bucket]) continue;
        int64_t count = (int64_t)(out->table[bucket] >> COUNT_SHIFT);
        uint32_t bits = bucket << LOW_BITS, exponent = bits >> 23 & 255;
        int64_t base = (bits & 0x7fffff) + (exponent ? 1 << 23 : 0) + is_negative;
        int64_t sum = count * base + (int64_t)(out->table[bucket] & (ONE_MORE - 1));
        sums[exponent ? exponent - 1 : 0] += is_negative ? -sum : sum;
        out->starts[out->used] = fmax(float_of((bucket + is_negative) << LOW_BITS), -0x1p128);
        out->counts[out->used++] = count;
    }
    memset(out->total, 0, TOTAL_BYTES);
    for (int bit = 0; bit < 8 * TOTAL_BYTES; bit++) {
        carry += sums[bit];
        out->total[bit / 8] |= (uint8_t)((carry & 1) << bit % 8);
        carry = (carry - (carry & 1)) / 2;
    }
}

void spread_of(const char *data, size_t n, struct spread *out) {
    struct survey found;
    uint64_t *table = memset(out->table, 0, sizeof out->table);
    int32_t low = INT32_MAX, high = INT32_MIN;
    out->nan = out->inf = out->zeros = 0, out->squares = 0, out->used = 0;
    for (size_t start = 0; start < n; start += CHUNK) {
        int count = survey_finite(data + 4 * start, chunk_at(start, n), &found, out), i = 0;
        if (!count) continue;
        low = found.low < low ? found.low : low, high = found.high > high ? found.high : high;
        out->zeros += found.zeros, out->squares += found.squares;
        if (found.low == found.high) table[found.buckets[0]] += found.terms[0] * (uint64_t)count, i = count;
        for (; i + LANES <= count; i += LANES) {
            PREFETCH(data + 4 * (start + (size_t)i), 4 * CHUNK);
            for (int j = 0; j < LANES; j++) table[found.buckets[i + j]] += found.terms[i + j];
        }
        for (; i < count; i++) table[found.buckets[i]] += found.terms[i];
    }
    out->low = of_rank(low), out->high = of_rank(high);
    list_buckets(out);
}

void count_patterns(const char *data, size_t n, uint32_t *counts) {
    size_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        const char *at = data + 2 * i;
        PREFETCH(at, 1024);
        /* Each addition to one counter would wait for the one before, and masks are mostly constant. */
        if (load32(at) == load32(at + 2) && !memcmp(at, at + 2, 2 * LANES - 2)) counts[load16(at)] += LANES;
        else for (int j = 0; j < LANES; j++) counts[load16(at + 2 * j)]++;
    }
    for (; i < n; i++) counts[load16(data + 2 * i)]++;
}

void gap_between(const char *a, enum type a_type, const char *b, enum type b_type, size_t n, struct gap *out) {
    float x[CHUNK], y[CHUNK];
    for (size_t start = 0; start < n && isfinite(out->aa + out->bb); start += CHUNK) {
        int count = chunk_at(start, n);
        loops->widen(a + start * (a_type == FLOAT32 ? 4 : 2), a_type, count, x);
        loops->widen(b + start * (b_type == FLOAT32 ? 4 : 2), b_type, count, y);
        for (; count % LANES; count++) x[count] = y[count] = 0;
        loops->compare(x, y, count, out);
    }
}

/* How many of some ascending values are below `x` or, with `or_equal`, not above it. */
static size_t rank_of(const double *values, size_t n, double x, int or_equal) {
    size_t low = 0;
    while (n) {
        size_t half = n / 2;
        int is_before = or_equal ? values[low + half] <= x : values[low + half] < x;
        low += is_before ? half + 1 : 0, n = is_before ? n - half - 1 : half;
    }
    return low;
}

static int exponent_of(double x) { int exponent; frexp(x, &exponent); return exponent; }

static int64_t bin_of(double x, int power) {
    double bin = floor(ldexp(x, -power));
    return x < 0 && !bin ? -1 : (int64_t)bin;
}

/* As `histogram` in histogram_sketch.py, which explains it. */
static int histogram_of(const double *values, size_t n, struct figures *out) {
    size_t tail = n >= 20 ? n / 20 : n > 4;
    while (tail && values[tail] == values[n - 1 - tail]) tail /= 8;
    double low = values[tail], high = values[n - 1 - tail], span = high - low;
    low = values[rank_of(values, n, low - span, 0)], high = values[rank_of(values, n, high + span, 1) - 1];
    double reach = fmax(-low, high);
    if (reach && reach < 1e-100) return 0;
    int wanted = low == high ? (low ? exponent_of(low) - 1 : 0) : exponent_of((high - low) / 39);
    int finest = exponent_of(fmax(reach, DBL_MIN)) - 53;
    out->power = wanted > finest ? wanted : finest;
    out->first = bin_of(low, out->power);
    out->bins = (int)(bin_of(high, out->power) - out->first + 1);
    double width = ldexp(1, out->power);
    size_t at = rank_of(values, n, (double)out->first * width, 0);
    out->below = (int64_t)at;
    for (int bin = 0; bin < out->bins && bin < MOST_BINS; bin++) {
        size_t count = rank_of(values + at, n - at, (double)(out->first + bin + 1) * width, 0);
        out->counts[bin] = (int64_t)count, at += count;
    }
    out->above = (int64_t)(n - at);
    return out->bins <= MOST_BINS;
}

int figures_of(const double *values, size_t n, struct figures *out) {
    for (out->nan = 0; n && isnan(values[n - 1]); n--) out->nan++;
    for (out->inf = 0; n && isinf(values[n - 1]); n--) out->inf++;
    for (; n && isinf(*values); n--, values++) out->inf++;
    double reach = n ? fmax(-values[0], values[n - 1]) : INFINITY;
    if (!(reach < 1e100) || (reach && reach < 1e-100)) return 0;
    double sum = 0, lost = 0, squares = 0, first = 0, second = 0;
    for (size_t i = 0; i < n; i++) { /* Knuth's two-sum keeps what each addition rounds away. */
        double next = sum + values[i], taken = next - sum;
        lost += (sum - (next - taken)) + (values[i] - taken);
        sum = next, squares += values[i] * values[i];
    }
    if (fabs(sum += lost) < 1e-9 * reach) return 0;
    out->low = values[0] + 0.0, out->high = values[n - 1] + 0.0;
    out->mean = fmin(fmax(sum / (double)n, out->low), out->high);
    double pivot = values[n / 2];
    for (size_t i = 0; i < n; i++) first += values[i] - pivot, second += (values[i] - pivot) * (values[i] - pivot);
    out->std = sqrt(fmax((double)n * second - first * first, 0)) / (double)n;
    out->l2 = sqrt(squares);
    out->zeros = (int64_t)(rank_of(values, n, 0, 1) - rank_of(values, n, 0, 0));
    return histogram_of(values, n, out);
}

static size_t count_buckets(const uint64_t *keys, size_t n, int shift) {
    size_t count = 1;
    for (size_t i = 1; i < n; i++) count += (keys[i] ^ keys[i - 1]) >> shift != 0;
    return count;
}

size_t join_buckets(struct joining *how, double *starts, int64_t *counts) {
    uint64_t *keys = (uint64_t *)counts; /* a key is read before a count takes its place */
    size_t n = how->n, used = 0;
    for (size_t i = 0; i < n; i++) {
        uint64_t bits = load64(how->starts + 8 * i);
        keys[i] = bits >> 63 ? -(bits & INT64_MAX) : bits;
    }
    int shift = n > how->most_buckets ? how->most_shift : how->shift;
    while (shift > how->shift && count_buckets(keys, n, shift - 1) <= how->most_buckets) shift--;
    uint64_t before = 0, total = 0;
    for (size_t i = 0; i < n; i++) { /* for each bucket: its key, and the count up to its end */
        uint64_t key = keys[i] >> shift << shift;
        used += !i | (key != before), before = key;
        total += how->counts ? load64(how->counts + 8 * i) : 1;
        memcpy(starts + used - 1, &key, 8), counts[used - 1] = (int64_t)total;
    }
    for (size_t i = used; i--;) {
        uint64_t key = load64((char *)(starts + i)), bits = key >> 63 ? -key | (uint64_t)1 << 63 : key;
        memcpy(starts + i, &bits, 8);
        if (starts[i] < -DBL_MAX) starts[i] = -DBL_MAX;
        if (i) counts[i] -= counts[i - 1];
    }
    how->shift = shift;
    return used;
}

int pool(const char *data, const struct pooling *how, double *out) {
    size_t width = how->shape[1], cells = how->cells[0] * how->cells[1], row = 0;
    double *sums = malloc(16 * width);
    if (!sums) return 0;
    float *lows = (float *)(sums + width), *highs = lows + width;
    for (size_t down = 1; down <= how->cells[0]; down++) {
        for (size_t i = 0; i < width; i++) sums[i] = 0, lows[i] = INFINITY, highs[i] = -INFINITY;
        for (; row < how->shape[0] && row + how->skipped[0] < down * how->by[0]; row++)
            loops->fold(data + 4 * row * width, width, lows, highs, sums);
        for (size_t across = 1, i = 0; across <= how->cells[1]; across++, out++) {
            double low = INFINITY, high = -INFINITY, sum = 0;
            for (; i < width && i + how->skipped[1] < across * how->by[1]; i++) {
                low = lows[i] < low || isnan(lows[i]) ? lows[i] : low;
                high = highs[i] > high || isnan(highs[i]) ? highs[i] : high;
                sum += sums[i];
            }
            out[0] = low, out[cells] = high, out[2 * cells] = sum;
        }
    }
    free(sums);
    return 1;
}
