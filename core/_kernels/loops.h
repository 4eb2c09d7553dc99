/* The loops that the compiler turns into vector instructions. passes.c includes this file once for
 * each instruction set, with NAME(x) giving the names and TARGET the attribute.
 *
 * A sum of floats is kept in LANES parts, since the compiler may not change the order of its terms.
 */

/* Values of any of the three types as float32, which holds them all exactly. */
TARGET static void NAME(widen)(const char *restrict data, enum type type, int n, float *restrict out) {
    if (type == FLOAT32) {
        memcpy(out, data, (size_t)n * 4);
    } else if (type == BFLOAT16) {
        for (int i = 0; i < n; i++) out[i] = float_of((uint32_t)load16(data + 2 * i) << 16);
    } else {
        for (int i = 0; i < n; i++) {
            uint32_t half = load16(data + 2 * i), size = half & 0x7fff;
            uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
            uint32_t tiny = bits_of((float)(int32_t)size * 0x1p-24f), is_tiny = -(uint32_t)(size < 0x400);
            out[i] = float_of((tiny & is_tiny) | (normal & ~is_tiny) | (half & 0x8000) << 16);
        }
    }
}

/* Finds the ends, zeros, squares and keys of a whole chunk of float32, and counts the keys of the
 * chunk before. Counting is scalar work, so in one loop the processor does both at the same time. */
TARGET static void NAME(survey)(const char *restrict data, uint32_t *restrict keys, uint64_t *restrict table, struct survey *restrict out) {
    float lows[LANES], highs[LANES];
    double squares[LANES] = {0};
    int zeros[LANES] = {0};
    for (int j = 0; j < LANES; j++) lows[j] = INFINITY, highs[j] = -INFINITY;
    for (size_t i = 0; i < CHUNK; i += LANES) {
        PREFETCH(data + 4 * i, 4096);
        for (size_t j = 0; j < LANES; j++) count_key(table, keys[i + j], 1);
        KEEP_LOOP
        for (size_t j = 0; j < LANES; j++) {
            uint32_t bits = load32(data + 4 * (i + j));
            float x = float_of(bits);
            lows[j] = lows[j] < x ? lows[j] : x;
            highs[j] = highs[j] > x ? highs[j] : x;
            squares[j] += (double)x * x;
            zeros[j] += !(bits << 1);
            keys[i + j] = key_of(bits);
        }
    }
    *out = NO_VALUES;
    for (int j = 0; j < LANES; j++) join_survey(out, (struct survey){lows[j], highs[j], zeros[j], squares[j]});
}

/* Adds to `gap`. `n` is a multiple of LANES. */
TARGET static void NAME(compare)(const float *restrict a, const float *restrict b, int n, struct gap *restrict gap) {
    double aa[LANES / 2] = {0}, bb[LANES / 2] = {0}, ab[LANES / 2] = {0}, dd[LANES / 2] = {0};
    for (int i = 0; i < n; i += LANES / 2)
        for (int j = 0; j < LANES / 2; j++) {
            double x = a[i + j], y = b[i + j];
            aa[j] += x * x, bb[j] += y * y, ab[j] += x * y, dd[j] += (y - x) * (y - x);
        }
    for (int j = 0; j < LANES / 2; j++) gap->aa += aa[j], gap->bb += bb[j], gap->ab += ab[j], gap->dd += dd[j];
    int unequal = 0, beyond = 0;
    int32_t widest = 0;
    for (int i = 0; i < n; i++) {
        int32_t size = (int32_t)(bits_of(b[i] - a[i]) & 0x7fffffff);
        widest = size > widest ? size : widest;
        unequal += a[i] != b[i];
    }
    gap->unequal += unequal;
    /* That difference was rounded, so only the few chunks that may hold the largest are looked at again. */
    if (unequal && (double)float_of((uint32_t)widest) * (1 + 0x1p-23) + 0x1p-126 > gap->largest)
        for (int i = 0; i < n; i++) {
            double size = fabs((double)b[i] - a[i]);
            gap->largest = size > gap->largest ? size : gap->largest;
        }
    if (unequal && (gap->atol || gap->rtol)) {
        double limits[CHUNK];
        for (int i = 0; i < n; i++) limits[i] = gap->rtol ? gap->rtol * fabs((double)b[i]) : 0;
        for (int i = 0; i < n; i++) beyond += fabs((double)b[i] - a[i]) > gap->atol + limits[i];
        unequal = beyond;
    }
    gap->differing += unequal;
}

/* Takes one more row into the ends and the sum of each column. A NaN stays at both ends. */
TARGET static void NAME(fold)(const char *restrict row, size_t n, float *restrict lows, float *restrict highs, double *restrict sums) {
    for (size_t i = 0; i < n; i++) {
        float x = float_of(load32(row + 4 * i));
        uint32_t is_nan = -(uint32_t)(x != x); /* all bits set are a NaN too */
        lows[i] = float_of(bits_of(x < lows[i] ? x : lows[i]) | is_nan);
        highs[i] = float_of(bits_of(x > highs[i] ? x : highs[i]) | is_nan);
        sums[i] += x;
    }
}

static const struct loops NAME(loops) = {NAME(widen), NAME(survey), NAME(compare), NAME(fold)};
