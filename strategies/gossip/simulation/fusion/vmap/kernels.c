// The layers of a small transformer in float32, where torch's kernels spend their time on passes over memory.
// kernels.py compiles and calls it. No sum depends on the number of threads.

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define FOR(i, count) for (int64_t i = 0; i < (count); i++)
#define PRAGMA(words) _Pragma(#words)
#define PARALLEL PRAGMA(omp parallel for schedule(static) num_threads(s.threads))
#define UNROLLED PRAGMA(GCC unroll 8)
#define INLINE static inline __attribute__((always_inline))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

// A product is made in tiles of ROWS x PANEL, which fill the registers, from DEPTH terms at a time.
enum { LANES = 8, ROWS = 6, PANEL = 2 * LANES, DEPTH = 256, LONGEST = 128, CHUNK = 4096 };

typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4)));

// How far apart the rows and the columns lie.
typedef struct {
    const float *at;
    int64_t row, column;
} Matrix;

INLINE Matrix flipped(Matrix m) { return (Matrix){m.at, m.column, m.row}; }

// exp(x) for x <= 0, to a relative 2e-7, in a form that the compiler vectorizes. A NaN stays one.
INLINE float exp_below_zero(float x) {
    union { float real; uint32_t bits; } power = {x * 1.44269504f + 12582912.f};
    const float whole = power.real - 12582912.f, r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    power.bits = (power.bits + 127) << 23;
    const float high = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    return x < -87 ? 0 : power.real * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * high))));
}

// A square of LANES x LANES, into a panel. Zipping each row with the one four rows on, three times, turns it.
INLINE void transpose(const float *source, int64_t stride, float *target) {
    typedef int32_t Places __attribute__((vector_size(4 * LANES)));
    Lanes rows[LANES], zipped[LANES];
    UNROLLED FOR(i, LANES) rows[i] = *(const Lanes *)(source + i * stride);
    UNROLLED FOR(round, 3) {
        UNROLLED FOR(i, LANES / 2) {
            zipped[2 * i] = __builtin_shuffle(rows[i], rows[i + 4], (Places){0, 8, 1, 9, 2, 10, 3, 11});
            zipped[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + 4], (Places){4, 12, 5, 13, 6, 14, 7, 15});
        }
        UNROLLED FOR(i, LANES) rows[i] = zipped[i];
    }
    UNROLLED FOR(i, LANES) *(Lanes *)(target + i * PANEL) = rows[i];
}

// `width` columns of out = a b + bias, for an a of m x k. A NULL bias is 0.
static void panel_product(Matrix a, Matrix b, const float *bias, float *out, int64_t out_row, int64_t m, int64_t width,
                          int64_t k) {
    float packed[DEPTH][PANEL] __attribute__((aligned(64))), first[PANEL] = {0};
    if (bias) memcpy(first, bias, width * sizeof(float));
    for (int64_t done = 0; done < k; done += DEPTH) {
        const int64_t depth = LESSER(DEPTH, k - done);
        if (width < PANEL) memset(packed, 0, depth * sizeof *packed);
        if (width == PANEL && b.column == 1)
            FOR(p, depth) memcpy(packed[p], b.at + (done + p) * b.row, sizeof *packed);
        else if (width == PANEL && b.row == 1 && depth % LANES == 0)
            FOR(half, 2) for (int64_t p = 0; p < depth; p += LANES)
                transpose(b.at + half * LANES * b.column + done + p, b.column, packed[p] + half * LANES);
        else
            FOR(j, width) FOR(p, depth) packed[p][j] = b.at[(done + p) * b.row + j * b.column];
        for (int64_t top = 0; top < m; top += ROWS) {
            const int64_t height = LESSER(ROWS, m - top);
            const float *rows[ROWS];
            Lanes sums[ROWS][2];
            UNROLLED FOR(i, ROWS) {
                rows[i] = a.at + (top + LESSER(i, height - 1)) * a.row + done * a.column;
                sums[i][0] = ((Lanes *)first)[0], sums[i][1] = ((Lanes *)first)[1];
            }
            FOR(p, depth) {
                const Lanes left = ((Lanes *)packed[p])[0], right = ((Lanes *)packed[p])[1];
                UNROLLED FOR(i, ROWS) {
                    const float factor = rows[i][p * a.column];
                    sums[i][0] += factor * left, sums[i][1] += factor * right;
                }
            }
            UNROLLED FOR(i, ROWS) if (i < height) {
                float *target = out + (top + i) * out_row;
                if (width == PANEL && !done) {
                    ((Lanes *)target)[0] = sums[i][0], ((Lanes *)target)[1] = sums[i][1];
                } else {
                    const Lanes tile[2] = {sums[i][0], sums[i][1]};
                    FOR(j, width) target[j] = (done ? target[j] : 0) + tile[j / LANES][j % LANES];
                }
            }
        }
        memset(first, 0, sizeof first);
    }
}

static void product(Matrix a, Matrix b, float *out, int64_t out_row, int64_t m, int64_t n, int64_t k) {
    for (int64_t j = 0; j < n; j += PANEL, b.at += PANEL * b.column)
        panel_product(a, b, 0, out + j, out_row, m, LESSER(PANEL, n - j), k);
}

typedef struct {
    int64_t threads, count, m, n, k, a[3], b[3], bias;
} Products;

// out[i] = a[i] b[i] + bias[i]. The fields `a`, `b` and `bias` are strides.
void products(const Products *shape, const float *a, const float *b, const float *bias, float *out) {
    const Products s = *shape;
    const int64_t panels = (s.n + PANEL - 1) / PANEL;
    PARALLEL FOR(task, s.count * panels) {
        const int64_t i = task / panels, j = task % panels * PANEL;
        panel_product((Matrix){a + i * s.a[0], s.a[1], s.a[2]}, (Matrix){b + i * s.b[0] + j * s.b[2], s.b[1], s.b[2]},
                      bias ? bias + i * s.bias + j : 0, out + i * s.m * s.n + j, s.n, s.m, LESSER(PANEL, s.n - j), s.k);
    }
}

// The last five are the strides of [batch, heads, rows, columns]. `other` is the mask's or the output's gradient's.
typedef struct {
    int64_t threads, batch, heads, queries, keys, width, is_causal, query[4], key[4], value[4], output[4], other[4];
} Attention;

#define HEAD(name, strides) \
    ((Matrix){name + task / s.heads * strides[0] + task % s.heads * strides[1], strides[2], strides[3]})
// Gradients are laid out as [batch, rows, heads, width].
#define GRADIENT(name, rows) name + (task / s.heads * rows * s.heads + task % s.heads) * s.width, s.heads * s.width

// Scores lie as [keys, queries], so that a softmax runs down the columns, for many queries at once.
#define EACH_SCORE(statement)                                                   \
    for (int key = 0; key < s.keys; key++)                                      \
        PRAGMA(omp simd) for (int query = 0; query < (int)s.queries; query++) { \
            const int64_t at = key * s.queries + query;                         \
            statement;                                                          \
        }

// `weights` and `mask` are [batch, heads, keys, queries]. A query that may see no key gets zeros, as in torch.
void attend(const Attention *shape, const float *query, const float *key, const float *value, const float *mask,
            const float *scale, float *weights, float *output) {
    const Attention s = *shape;
    PARALLEL FOR(task, s.batch * s.heads) {
        float *own = weights + task * s.queries * s.keys, peak[LONGEST], total[LONGEST];
        const float factor = *scale;
        const int reach = s.is_causal ? 0 : LONGEST;
        product(HEAD(key, s.key), flipped(HEAD(query, s.query)), own, s.queries, s.keys, s.queries, s.width);
        EACH_SCORE(own[at] = key > query + reach ? -INFINITY : own[at] * factor)
        if (mask) {
            const float *added = HEAD(mask, s.other).at;
            EACH_SCORE(own[at] += added[at])
        }
        FOR(i, s.queries) peak[i] = -FLT_MAX, total[i] = 0;
        EACH_SCORE(peak[query] = own[at] > peak[query] ? own[at] : peak[query])
        EACH_SCORE(total[query] += own[at] = exp_below_zero(own[at] - peak[query]))
        PRAGMA(omp simd) FOR(i, s.queries) total[i] = total[i] == 0 ? 0 : 1 / total[i];
        EACH_SCORE(own[at] *= total[query])
        const Matrix target = HEAD(output, s.output);
        product((Matrix){own, 1, s.queries}, HEAD(value, s.value), (float *)target.at, target.row, s.queries, s.width,
                s.keys);
    }
}

void attend_backward(const Attention *shape, const float *query, const float *key, const float *value,
                     const float *gradient, const float *scale, const float *weights, float *for_query, float *for_key,
                     float *for_value) {
    const Attention s = *shape;
    PARALLEL FOR(task, s.batch * s.heads) {
        float scores[LONGEST * LONGEST], mean[LONGEST];
        const float *own = weights + task * s.queries * s.keys, factor = *scale;
        const Matrix given = HEAD(gradient, s.other), for_scores = {scores, s.queries, 1};
        product((Matrix){own, s.queries, 1}, given, GRADIENT(for_value, s.keys), s.keys, s.width, s.queries);
        product(HEAD(value, s.value), flipped(given), scores, s.queries, s.keys, s.queries, s.width);
        FOR(i, s.queries) mean[i] = 0;
        EACH_SCORE(mean[query] += own[at] * scores[at])
        EACH_SCORE(scores[at] = factor * own[at] * (scores[at] - mean[query]))
        product(flipped(for_scores), HEAD(key, s.key), GRADIENT(for_query, s.queries), s.queries, s.width, s.keys);
        product(for_scores, HEAD(query, s.query), GRADIENT(for_key, s.keys), s.keys, s.width, s.queries);
    }
}

// The normal distribution up to x, to 1e-7, given exp(-x²/2). It is formula 26.2.17 of Abramowitz and Stegun.
INLINE float normal_below(float x, float bell) {
    const float t = 1 / (1 + 0.2316419f * fabsf(x));
    const float high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const float tail = 0.39894228f * bell * t * (0.319381530f + t * (-0.356563782f + t * high));
    return x < 0 ? tail : 1 - tail;
}

typedef struct {
    int64_t threads, size;
} Values;

#define EACH_VALUE(result)                                                              \
    const Values s = *shape;                                                            \
    PARALLEL FOR(chunk, (s.size + CHUNK - 1) / CHUNK) {                                 \
        const int64_t start = chunk * CHUNK, end = LESSER(start + CHUNK, s.size);       \
        PRAGMA(omp simd) for (int64_t i = start; i < end; i++) {                        \
            const float x = input[i], bell = exp_below_zero(-0.5f * x * x);             \
            output[i] = result;                                                         \
        }                                                                               \
    }

void gelu(const Values *shape, const float *input, float *output) { EACH_VALUE(x * normal_below(x, bell)) }

void gelu_backward(const Values *shape, const float *input, const float *gradient, float *output) {
    EACH_VALUE(gradient[i] * (normal_below(x, bell) + 0.39894228f * x * bell))
}

typedef struct {
    int64_t threads, nodes, rows, width;
} Rows;

// Each node has a weight and a bias. `statistics` holds each row's mean and inverse standard deviation.
void layer_norm(const Rows *shape, const float *input, const float *weight, const float *bias, const float *eps,
                float *statistics, float *output) {
    const Rows s = *shape;
    PARALLEL FOR(row, s.nodes * s.rows) {
        const float *x = input + row * s.width, *scale = weight + row / s.rows * s.width;
        const float *shift = bias + row / s.rows * s.width;
        float total = 0, squares = 0;
        PRAGMA(omp simd reduction(+ : total)) FOR(j, s.width) total += x[j];
        const float mean = statistics[2 * row] = total / s.width;
        PRAGMA(omp simd reduction(+ : squares)) FOR(j, s.width) squares += (x[j] - mean) * (x[j] - mean);
        const float inverse = statistics[2 * row + 1] = 1 / sqrtf(squares / s.width + *eps);
        PRAGMA(omp simd) FOR(j, s.width) output[row * s.width + j] = (x[j] - mean) * inverse * scale[j] + shift[j];
    }
}

// `for_weight` and `for_bias` must be 0.
void layer_norm_backward(const Rows *shape, const float *input, const float *weight, const float *statistics,
                         const float *gradient, float *for_input, float *for_weight, float *for_bias) {
    const Rows s = *shape;
    PARALLEL FOR(node, s.nodes) for (int64_t row = node * s.rows; row < (node + 1) * s.rows; row++) {
        const float *x = input + row * s.width, *given = gradient + row * s.width, *scale = weight + node * s.width;
        const float mean = statistics[2 * row], inverse = statistics[2 * row + 1];
        float total = 0, along = 0;
        PRAGMA(omp simd reduction(+ : total, along)) FOR(j, s.width) {
            const float normalized = (x[j] - mean) * inverse;
            total += given[j] * scale[j], along += given[j] * scale[j] * normalized;
            for_weight[node * s.width + j] += given[j] * normalized, for_bias[node * s.width + j] += given[j];
        }
        total /= s.width, along *= inverse / s.width;
        PRAGMA(omp simd) FOR(j, s.width)
            for_input[row * s.width + j] = (given[j] * scale[j] - total - (x[j] - mean) * along) * inverse;
    }
}

typedef struct {
    int64_t threads, rows, classes, ignored;
} Scores;

// Each row's loss. `statistics` holds its greatest score, and the inverse of its sum of exponentials.
void cross_entropy(const Scores *shape, const float *input, const int64_t *targets, float *statistics, float *losses) {
    const Scores s = *shape;
    PARALLEL FOR(row, s.rows) {
        const float *x = input + row * s.classes;
        float peak = -INFINITY, total = 0;
        PRAGMA(omp simd reduction(max : peak)) FOR(j, s.classes) peak = x[j] > peak ? x[j] : peak;
        PRAGMA(omp simd reduction(+ : total)) FOR(j, s.classes) total += exp_below_zero(x[j] - peak);
        statistics[2 * row] = peak, statistics[2 * row + 1] = 1 / total;
        losses[row] = targets[row] == s.ignored ? 0 : peak - x[targets[row]] + logf(total);
    }
}

void cross_entropy_backward(const Scores *shape, const float *input, const int64_t *targets, const float *statistics,
                            const float *gradient, float *for_input) {
    const Scores s = *shape;
    PARALLEL FOR(row, s.rows) {
        const int counts = targets[row] != s.ignored;
        const float *x = input + row * s.classes, given = counts ? gradient[row] : 0;
        const float peak = statistics[2 * row], factor = given * statistics[2 * row + 1];
        PRAGMA(omp simd) FOR(j, s.classes) for_input[row * s.classes + j] = factor * exp_below_zero(x[j] - peak);
        if (counts) for_input[row * s.classes + targets[row]] -= given;
    }
}
