#include "passes.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A chunk stays in the nearest cache, so that memory is read once however many loops go over it. */
enum { CHUNK = 1024, LANES = 16, GROUP = 2 * LANES, LOW_BITS = 18 };

#ifdef __GNUC__
#define PREFETCH(at, ahead) __builtin_prefetch((const void *)((uintptr_t)(at) + (ahead)))
#else
#define PREFETCH(at, ahead) ((void)0)
#endif

/* GCC would unroll a short loop entirely, and then fail to vectorize it. */
#if defined(__GNUC__) && !defined(__clang__)
#define KEEP_LOOP _Pragma("GCC unroll 4")
#else
#define KEEP_LOOP
#endif

static inline uint16_t load16(const char *at) { uint16_t x; memcpy(&x, at, 2); return x; }
static inline uint32_t load32(const char *at) { uint32_t x; memcpy(&x, at, 4); return x; }
static inline uint64_t load64(const char *at) { uint64_t x; memcpy(&x, at, 8); return x; }
static inline float float_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static inline int chunk_at(size_t start, size_t n) { return n - start < CHUNK ? (int)(n - start) : CHUNK; }

/* A float32's key has its bucket above LOW_BITS. Taking one from a negative number's bits makes
 * dropping the low ones round it down. */
static inline uint32_t key_of(uint32_t bits) { return bits << 1 ? bits - (bits >> 31) : 0; }

/* One addition both counts a key and sums it, and those sums make the total exact. */
#define ONE_MORE ((uint64_t)1 << 40)
static inline void count_key(uint64_t *table, uint64_t key, uint64_t times) { table[key >> LOW_BITS] += (ONE_MORE + key) * times; }

struct survey {
    float low, high;
    int zeros;
    double squares;
};
static const struct survey NO_VALUES = {INFINITY, -INFINITY, 0, 0};

static inline void join_survey(struct survey *all, struct survey part) {
    all->low = all->low < part.low ? all->low : part.low;
    all->high = all->high > part.high ? all->high : part.high;
    all->zeros += part.zeros, all->squares += part.squares;
}

struct loops {
    void (*widen)(const char *, enum type, int, float *);
    void (*survey)(const char *, uint32_t *, uint64_t *, struct survey *);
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

/* A finite float32 is its mantissa times two to the power of its place, in units of 2^-149. */
static int place_of(uint32_t bits) { return bits >> 23 & 255 ? (int)(bits >> 23 & 255) - 1 : 0; }
static int64_t mantissa_of(uint32_t bits) { return (bits & 0x7fffff) + (bits >> 23 & 255 ? 1 << 23 : 0); }

/* The sum of each term times two to the power of its index, as one long integer. */
static void add_places(const int64_t terms[8 * SUM_BYTES], uint8_t sum[SUM_BYTES]) {
    int64_t carry = 0;
    memset(sum, 0, SUM_BYTES);
    for (int bit = 0; bit < 8 * SUM_BYTES; bit++) {
        carry += terms[bit];
        sum[bit / 8] |= (uint8_t)((carry & 1) << bit % 8);
        carry = (carry - (carry & 1)) / 2;
    }
}

/* From the table: the finite buckets in ascending order, and the sum of all their values. */
static void list_buckets(const uint64_t *table, struct spread *out) {
    enum { FINITE = 0x7f800000 >> LOW_BITS };
    int64_t sums[8 * SUM_BYTES] = {0};
    for (int i = -FINITE; i < FINITE; i++) {
        uint32_t is_negative = i < 0, bucket = (uint32_t)(is_negative ? BUCKETS / 2 - 1 - i : i), bits = bucket << LOW_BITS;
        if (!table[bucket]) continue;
        /* Each key added ONE_MORE and the bucket's bits. All their low bits together are less than that. */
        int64_t count = (int64_t)(table[bucket] / (ONE_MORE + bits)), rest = (int64_t)(table[bucket] % (ONE_MORE + bits));
        int64_t sum = count * (mantissa_of(bits) + is_negative) + rest;
        sums[place_of(bits)] += is_negative ? -sum : sum;
        double start = float_of((bucket + is_negative) << LOW_BITS);
        out->starts[out->used] = isinf(start) ? -0x1p128 : start;
        out->counts[out->used++] = count;
    }
    add_places(sums, out->total);
}

/* Surveys and counts up to a chunk of values, finite or not, one at a time and each `times` times. */
static struct survey survey_each(const char *data, int n, int times, struct spread *out) {
    uint32_t finite[CHUNK];
    int kept = 0, nan = 0;
    for (int i = 0; i < n; i++) { /* with no branch, since scattered NaNs would defeat its prediction */
        uint32_t bits = load32(data + 4 * i), size = bits & 0x7fffffff;
        finite[kept] = bits, kept += size < 0x7f800000, nan += size > 0x7f800000;
    }
    out->nan += nan * times, out->inf += (n - kept - nan) * times;
    struct survey found = NO_VALUES;
    for (int i = 0; i < kept; i++) {
        float x = float_of(finite[i]);
        join_survey(&found, (struct survey){x, x, !(finite[i] << 1), (double)x * x});
        count_key(out->scratch.buckets, key_of(finite[i]), (uint64_t)times);
    }
    found.zeros *= times, found.squares *= times;
    return found;
}

/* Fills in keys that count for nothing. They are of different NaNs, so no addition waits for the last. */
static void void_keys(uint32_t *keys) {
    for (uint32_t i = 0; i < CHUNK; i++) keys[i] = 0x7f800000 + (i % LANES << LOW_BITS);
}

void spread_of_singles(const char *data, size_t n, struct spread *out) {
    uint64_t *table = memset(out->scratch.buckets, 0, sizeof out->scratch.buckets);
    uint32_t keys[CHUNK]; /* not counted yet */
    struct survey all = NO_VALUES, found;
    out->nan = out->inf = 0, out->used = 0;
    void_keys(keys);
    for (size_t start = 0; start < n; start += CHUNK) {
        const char *chunk = data + 4 * start;
        int count = chunk_at(start, n);
        if (!memcmp(chunk, chunk + 4, 4 * (size_t)(count - 1))) {
            found = survey_each(chunk, 1, count, out);
        } else if (count < CHUNK) {
            found = survey_each(chunk, count, 1, out);
        } else {
            loops->survey(chunk, keys, table, &found);
            if (!isfinite(found.squares)) void_keys(keys), found = survey_each(chunk, count, 1, out);
        }
        join_survey(&all, found);
    }
    for (int i = 0; i < CHUNK; i++) count_key(table, keys[i], 1);
    out->low = all.low + 0.0, out->high = all.high + 0.0, out->zeros = all.zeros, out->squares = all.squares;
    list_buckets(table, out);
}

/* Whether GROUP values of two bytes are all the same. Most groups fail the first test. */
static inline int is_constant(const char *at) {
    uint64_t first = load64(at), differing = 0;
    if (first != load64(at + 2)) return 0;
    for (int j = 8; j < 2 * GROUP; j += 8) differing |= first ^ load64(at + j);
    return !differing;
}

void count_patterns(const char *data, size_t n, uint32_t *counts) {
    size_t i = 0;
    for (; i + GROUP <= n; i += GROUP) {
        const char *at = data + 2 * i;
        PREFETCH(at, 2048);
        /* Each addition to one counter would wait for the one before, and masks are mostly constant. */
        if (is_constant(at)) {
            counts[load16(at)] += GROUP;
        } else {
            /* Two at a time, since compilers unroll no more than 16 turns. */
            for (int j = 0; j < GROUP; j += 2) counts[load16(at + 2 * j)]++, counts[load16(at + 2 * j + 2)]++;
        }
    }
    for (; i < n; i++) counts[load16(data + 2 * i)]++;
}

/* Lists the patterns of floats that occur, in the order of their values, and gives their number. */
static size_t list_patterns(const uint32_t *table, uint16_t *patterns) {
    size_t n = 0;
    for (int rank = -0x8000; rank < 0x8000; rank += GROUP) {
        int first = rank < 0 ? 0x8000 - GROUP - rank : rank, reversed = rank < 0 ? GROUP - 1 : 0;
        uint32_t any = 0;
        KEEP_LOOP
        for (int j = 0; j < GROUP; j++) any |= table[first + j];
        for (int j = 0; any && j < GROUP; j++) {
            patterns[n] = (uint16_t)(first + (j ^ reversed));
            n += table[patterns[n]] != 0;
        }
    }
    return n;
}

void spread_of_halves(const char *data, enum type type, size_t n, struct spread *out) {
    uint32_t *table = memset(out->scratch.table, 0, sizeof out->scratch.table);
    uint16_t *patterns = out->scratch.patterns;
    count_patterns(data, n, table);
    size_t distinct = list_patterns(table, patterns), used = 0;
    int64_t sums[8 * SUM_BYTES] = {0}, squares[8 * SUM_BYTES] = {0};
    float values[CHUNK];
    out->nan = out->inf = 0, out->zeros = table[0] + table[0x8000];
    for (size_t i = 0; i < distinct; i++) {
        if (i % CHUNK == 0) loops->widen((const char *)(patterns + i), type, chunk_at(i, distinct), values);
        float x = values[i % CHUNK];
        int64_t count = table[patterns[i]];
        if (isfinite(x)) {
            uint32_t bits = bits_of(x);
            int64_t mantissa = mantissa_of(bits), leading = mantissa >> 13; /* the other bits are zeros */
            sums[place_of(bits)] += count * (bits >> 31 ? -mantissa : mantissa);
            squares[2 * (place_of(bits) + 13)] += count * leading * leading;
            out->starts[used] = x, out->counts[used++] = count;
        } else {
            *(isnan(x) ? &out->nan : &out->inf) += count;
        }
    }
    out->used = used, out->low = used ? out->starts[0] + 0.0 : 0, out->high = used ? out->starts[used - 1] + 0.0 : 0;
    add_places(sums, out->total);
    add_places(squares, out->exact_squares);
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

/* How many values the buckets before the given one hold. */
static int64_t count_before(const struct sketch *of, size_t bucket) { return of->ranks && bucket ? of->ranks[bucket - 1] : (int64_t)bucket; }

/* The start of the bucket that holds the value of the given rank. */
static double start_at(const struct sketch *of, int64_t rank) {
    size_t low = 0, high = of->n - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (count_before(of, middle + 1) <= rank) low = middle + 1;
        else high = middle;
    }
    return of->starts[low];
}

int histogram_of(const struct sketch *of, struct histogram *out) {
    const double *starts = of->starts;
    size_t n = of->n;
    int64_t count = count_before(of, n), tail = count >= 20 ? count / 20 : count > 4;
    while (tail && start_at(of, tail) == start_at(of, count - 1 - tail)) tail /= 8;
    double low = start_at(of, tail), high = start_at(of, count - 1 - tail), span = high - low;
    low = starts[rank_of(starts, n, low - span, 0)], high = starts[rank_of(starts, n, high + span, 1) - 1];
    double reach = fmax(-low, high);
    if (!(reach < 1e100) || (reach && reach < 1e-100)) return 0;
    int wanted = low == high ? (low ? exponent_of(low) - 1 : 0) : exponent_of((high - low) / 39);
    int finest = exponent_of(fmax(reach, DBL_MIN)) - 1 - of->bits;
    finest = finest > of->finest ? finest : of->finest;
    out->power = wanted > finest ? wanted : finest;
    out->first = bin_of(low, out->power);
    out->bins = (int)(bin_of(high, out->power) - out->first + 1);
    double width = ldexp(1, out->power);
    size_t at = rank_of(starts, n, (double)out->first * width, 0);
    out->below = count_before(of, at);
    for (int bin = 0; bin < out->bins && bin < MOST_BINS; bin++) {
        size_t end = at + rank_of(starts + at, n - at, (double)(out->first + bin + 1) * width, 0);
        out->counts[bin] = count_before(of, end) - count_before(of, at), at = end;
    }
    out->above = count - count_before(of, at);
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
    return histogram_of(&(struct sketch){values, NULL, n, 52, -1074}, &out->histogram);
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
