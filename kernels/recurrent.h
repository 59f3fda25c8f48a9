/* A gated delta net: the recurrent layer of Qwen3.5, between its projections. The calls are queued
 * like the operations of kernels.h.
 *
 * Each token has a query q and a key k for each key head, and for each value head a value v, an
 * output gate z and two numbers, b and a. Value head h uses key head h / (value_heads / key_heads),
 * and keeps a matrix S[key_dim][value_dim] that starts as zeros. All that follows is in fp32.
 *
 *   q, k, v = silu(the sum over taps t of convolution[t] × the raw values taps − 1 − t tokens ago)
 *   k       = k / sqrt(k · k + ST_RECURRENT_L2_EPSILON); likewise q, and q /= sqrt(key_dim)
 *   S       = exp(−exp(log_rates[h]) × softplus(a + time_biases[h])) × S
 *   S       = S + k ⊗ (sigmoid(b) × (v − kᵀS))
 *   out     = rms_norm(qᵀS) × norm × silu(z)
 *
 * Raw values before the first token are 0. */
#pragma once

#include "base/error.h"
#include "base/recurrent.h"
#include "base/tensor.h"
#include "kernels/kv_cache.h"

#define ST_RECURRENT_L2_EPSILON 1e-6F

typedef struct st_device st_device;
typedef struct st_step st_step;
typedef struct st_recurrent st_recurrent;

typedef struct {
    st_recurrent_shape shape;         /* the step's */
    st_tensor convolution[3];         /* of the queries, keys and values: [heads × dim][taps] */
    st_tensor log_rates, time_biases; /* [value_heads] */
    st_tensor norm;                   /* [value_dim] */
    float norm_epsilon;
} st_recurrent_spec;

/* Where a row of one key head's state lies, in bytes from the cache's `data`. The cache is a view
 * in which a "token" is a row of the state, and `pages` is one of the lists of st_batch_state. */
ST_HOST_DEVICE uint64_t st_recurrent_row_offset(const st_kv_cache *states, const uint32_t *pages,
                                                uint32_t layer, uint32_t key_head, uint32_t row) {
    return st_kv_pair_offset(states, pages[row / states->block_tokens], layer, key_head) +
           (uint64_t)(row % states->block_tokens) * states->head_dim * sizeof(float);
}

typedef struct {
    /* The spec's tensors are not needed once this returns. */
    st_recurrent *(*create)(st_device *device, const st_recurrent_spec *spec, st_error *error);
    void (*free)(st_device *device, st_recurrent *layer);

    /* out[rows][value_heads][value_dim], for the loaded batch. `projected` is in 16 bits, as
     * `project` leaves it, and `gates` is [rows][b, a][value_heads], as `project_logits` does.
     *
     * A sequence starts from its state's `from` pages, or from zeros if it has nothing cached. It
     * first applies as many of the state's tentative rows as bring the position to `cached`. That
     * count is clamped to ST_MOST_TENTATIVE_ROWS, as warm-up runs on states that hold anything.
     * `to` gets the state before the step's own tentative rows, with those rows' inputs. A
     * `snapshot` has no tentative rows. Both are whole afterwards, and nothing else is written.
     *
     * Where `from` and `to` list the same pages, a back end may instead leave the matrices as they
     * are, and keep all the rows since as tentative ones, if they fit. */
    void (*run)(st_step *step, void *out, const void *projected, const float *gates,
                const st_kv_cache *states, uint32_t place, const st_recurrent *layer);
} st_recurrent_calls;
