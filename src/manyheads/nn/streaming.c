/* The two products of a decode step, each of which streams the cache from memory once. See streaming.py.
 *
 * Everything is float32. The cache's rows lie end to end within a KV head; all other arrays are contiguous.
 */

#include <stdint.h>

/* One copy for each instruction set. The loader picks the best that the CPU has. */
#define FOR_EVERY_CPU __attribute__((target_clones("avx512f", "fma", "default")))

enum { ROWS_AT_ONCE = 4, FLOATS_A_LINE = 16, FLOATS_AHEAD = 2048 };
enum { FOR_READING = 0, INTO_LEVEL_2 = 2 };

typedef struct {
    const float *rows;
    int64_t batch, kv_heads, keys, d_head;
    int64_t batch_stride, head_stride;
} Cache;

static const float *row_of(const Cache *cache, int64_t head, int64_t key) {
    int64_t sequence = head / cache->kv_heads;
    int64_t kv_head = head % cache->kv_heads;
    return cache->rows + sequence * cache->batch_stride + kv_head * cache->head_stride + key * cache->d_head;
}

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Ask for later rows now, so that they arrive during the arithmetic. Asking past the end is harmless. */
static inline void prefetch(const float *rows, int64_t floats) {
    for (int64_t i = 0; i < floats; i += FLOATS_A_LINE)
        __builtin_prefetch(rows + FLOATS_AHEAD + i, FOR_READING, INTO_LEVEL_2);
}

FOR_EVERY_CPU
static void score_stretch(const float *k, int64_t count, int64_t keys, int64_t d_head, const float *q,
                          int64_t queries, float *scores) {
    /* Four sums at once keep the multiplier busy while each waits for its last term. */
    int64_t key = 0;
    for (; key + ROWS_AT_ONCE <= count; key += ROWS_AT_ONCE) {
        const float *rows = k + key * d_head;
        prefetch(rows, ROWS_AT_ONCE * d_head);
        for (int64_t query = 0; query < queries; query++) {
            float a = 0, b = 0, c = 0, d = 0;
            for (int64_t i = 0; i < d_head; i++) {
                float component = q[query * d_head + i];
                a += component * rows[i];
                b += component * rows[d_head + i];
                c += component * rows[2 * d_head + i];
                d += component * rows[3 * d_head + i];
            }
            float *found = scores + query * keys + key;
            found[0] = a, found[1] = b, found[2] = c, found[3] = d;
        }
    }
    for (; key < count; key++)
        for (int64_t query = 0; query < queries; query++) {
            float sum = 0;
            for (int64_t i = 0; i < d_head; i++)
                sum += q[query * d_head + i] * k[key * d_head + i];
            scores[query * keys + key] = sum;
        }
}

FOR_EVERY_CPU
static void mix_stretch(const float *restrict v, int64_t count, int64_t keys, int64_t d_head,
                        const float *patterns, int64_t queries, float *restrict z) {
    int64_t key = 0;
    for (; key + ROWS_AT_ONCE <= count; key += ROWS_AT_ONCE) {
        const float *rows = v + key * d_head;
        prefetch(rows, ROWS_AT_ONCE * d_head);
        for (int64_t query = 0; query < queries; query++) {
            const float *weights = patterns + query * keys + key;
            float a = weights[0], b = weights[1], c = weights[2], d = weights[3];
            for (int64_t i = 0; i < d_head; i++)
                z[query * d_head + i] +=
                    a * rows[i] + b * rows[d_head + i] + c * rows[2 * d_head + i] + d * rows[3 * d_head + i];
        }
    }
    for (; key < count; key++)
        for (int64_t query = 0; query < queries; query++)
            for (int64_t i = 0; i < d_head; i++)
                z[query * d_head + i] += patterns[query * keys + key] * v[key * d_head + i];
}

/* scores [batch, kv_heads, queries, keys] = q [batch, kv_heads, queries, d_head] times the keys. */
void score(const Cache *k, const float *q, int64_t queries, int64_t stretch, int64_t threads, float *scores) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t head = 0; head < k->batch * k->kv_heads; head++)
        for (int64_t start = 0; start < k->keys; start += stretch)
            score_stretch(row_of(k, head, start), smaller(stretch, k->keys - start), k->keys, k->d_head,
                          q + head * queries * k->d_head, queries, scores + head * queries * k->keys + start);
}

/* z [batch, kv_heads, stretches, queries, d_head] += patterns [batch, kv_heads, queries, keys] times the values. */
void mix(const Cache *v, const float *patterns, int64_t queries, int64_t stretch, int64_t threads, float *z) {
    int64_t stretches = (v->keys + stretch - 1) / stretch;
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t head = 0; head < v->batch * v->kv_heads; head++)
        for (int64_t start = 0; start < v->keys; start += stretch)
            mix_stretch(row_of(v, head, start), smaller(stretch, v->keys - start), v->keys, v->d_head,
                        patterns + head * queries * v->keys + start, queries,
                        z + (head * stretches + start / stretch) * queries * v->d_head);
}
