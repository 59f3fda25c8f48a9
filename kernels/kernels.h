/* The one table of operations and device calls that every back end fills in.
 *
 * Operations are queued, run in order, and return at once; their arguments are copied. They cannot
 * fail on the spot: a device keeps its first failure, skips what follows, and reports it from
 * `event_wait` and `finish`. One thread queues work. Activations are row-major, in the device's
 * 16-bit type; sums and softmax are fp32. */
#pragma once

#include "base/activation.h"
#include "base/error.h"
#include "base/recurrent.h"
#include "base/sampling.h"
#include "base/weight.h"
#include "kernels/drafting.h"
#include "kernels/experts.h"
#include "kernels/group.h"
#include "kernels/host_store.h"
#include "kernels/kv_cache.h"
#include "kernels/link.h"
#include "kernels/recurrent.h"

typedef struct st_event st_event;     /* a point in the device's queue */
typedef struct st_matrix st_matrix;   /* weights, in whatever layout the back end likes */
typedef struct st_step st_step;       /* the device's copy of a batch, and scratch memory */
typedef struct st_sampler st_sampler; /* for each slot: the last token, penalty counts, biases */

/* The most steps that may be queued and unfinished, counting the one being queued. */
enum { ST_STEPS_IN_FLIGHT = 2 };

/* A linear layer, with the norm that comes before it, if any. With no parts it is a norm alone. */
typedef struct {
    /* Stacked by rows: {query, key, value}, {gate, up}, a recurrent layer's four, or just one. They
     * share a format, group sizes, a scale type and `column_inputs`; each has its own groups and
     * `global_scale`. */
    st_weight parts[4];
    st_tensor biases[4]; /* for all parts or for none */
    uint32_t part_count;
    st_tensor norm; /* its gain; no rows for none */
    float norm_epsilon;
    bool embedding; /* `embed` or `add_positions` will read it too */
    bool viewed;    /* `view_without_norm` will be given it */
    /* Each use comes straight after a `project` of the same rows, so the two may run together. */
    bool follows_projection;
    /* NULL, or the matrix whose product comes straight after each `project_gated` with this one,
     * and is all that reads its result. That result may then never be stored. */
    const st_matrix *only_reader;
    bool norm_centered;  /* a layer norm, which takes the mean off first; otherwise an RMS norm */
    st_tensor norm_bias; /* of a layer norm; may be absent */
    /* For `project_qkv`: gains of RMS norms over each head, after the bias and before rotating,
     * with `norm_epsilon`. Both or neither. */
    st_tensor query_norm, key_norm;
    st_tensor value_norm; /* likewise, or absent */
} st_matrix_spec;

/* A table of rotary positions. Dimension i of a head turns with dimension i + dims / 2, and those
 * from `dims` on are left alone. */
typedef struct {
    const float *frequencies; /* dims / 2 of them; angles are fp32 products; 0 rotates nothing */
    uint32_t dims;            /* even, and at most head_dim; 0 for a table that no layer uses */
    float magnitude;          /* multiplies the sines and cosines */
} st_rope_spec;

enum { ST_MAX_ROPES = 2 };

/* Everything that bounds a step. Widths are multiples of 8. */
typedef struct {
    uint32_t max_rows, max_sequences, max_outputs, max_context;
    /* A layer's KV heads and head size are those of its cache, and at most these. */
    uint32_t hidden, intermediate, vocabulary, heads, kv_heads, head_dim, block_tokens;
    st_rope_spec ropes[ST_MAX_ROPES];
    uint32_t window; /* of the layers that have one */
    st_experts_shape experts;
    /* A sequence has a block table for each lane: first for the layers that have no window, if
     * there are any, and then `window_lanes` for the others. With none of those, all share one. */
    uint32_t lanes, window_lanes; /* the first may be 0 for 1 */
    uint32_t state_pages;         /* that a recurrent state lies in */
    st_recurrent_shape recurrent; /* with this rank's heads */
    /* Of the layers without a window, and with one. Zeros stand for `kv_heads` and `head_dim`. */
    struct {
        uint32_t kv_heads, head_dim;
    } layer_heads[2];
    /* Only a sequence's first row sees its first key, which is finite. `attend` then takes only
     * sequences of one row. */
    bool skips_first;
} st_step_spec;

/* One layer's attention, for `project_qkv` and `attend`. */
typedef struct {
    uint32_t layer; /* in the cache */
    uint32_t rope;  /* among the step's `ropes` */
    float scale;    /* of scores, above 0; most models have 1 / sqrtf(head_dim) */
    /* 0, or the step's: the keys that a query sees, its own included. Those before it are finite.
     */
    uint32_t window;
    /* NULL, or device memory with a score for each query head. That score joins the softmax
     * unscaled, and has no value. */
    const float *sinks;
    float kv_scales[2]; /* the checkpoint's, for the keys and values of an FP8 cache; or 0 */
    uint32_t lane;      /* whose block table it reads */
} st_attention_spec;

/* Where a sequence's recurrent state lies. Each list has the step's `state_pages`. */
typedef struct {
    const uint32_t *from; /* before the step; it is not read if no token is cached */
    const uint32_t *to;   /* after it; either the same pages, or none of them */
    /* NULL, or where to put a copy of the state after the first `snapshot_at` tokens. That is the
     * end of a block, and of one of the step's rows. */
    const uint32_t *snapshot;
    uint32_t snapshot_at;
    uint32_t tentative; /* how many of the last rows the next step may run again, or replace */
} st_batch_state;

/* Drafts that queued draws have yet to write, in memory from `host_alloc`. */
typedef struct {
    const int32_t *tokens; /* NULL for none */
    size_t stride;
} st_pending_drafts;

/* A draw that failed, or whose token the model lacks, gives a draft all the same. */
ST_HOST_DEVICE int32_t st_draft_token(int32_t drawn, uint32_t vocabulary) {
    return (uint32_t)drawn < vocabulary ? drawn : 0;
}

/* One sequence's part in a step. Its rows follow those of the sequence before it. */
typedef struct {
    uint32_t cached;       /* tokens already in the cache; the first new one has this position */
    uint32_t rows;         /* new tokens, at least 1 */
    uint32_t outputs;      /* how many of its last rows need logits */
    const int32_t *tokens; /* NULL: its one row is the token last sampled for `slot` */
    uint32_t slot;         /* in the sampler */
    /* The first lane's table, with enough pages for cached + rows tokens. In a window's lane, the
     * pages before st_first_kept_block of the first row may be another sequence's by now. */
    const uint32_t *blocks;
    uint32_t lane_stride; /* from one lane's table to the next */
    st_batch_state state;
    st_pending_drafts drafts; /* they replace the tokens of its rows after the first */
} st_batch_sequence;

/* The row counts that a forward pass runs with. A back end may pad them, up to the spec's bounds,
 * with rows that touch no sequence. */
typedef struct {
    uint32_t rows, outputs;
} st_step_shape;

typedef enum {
    ST_COMBINE_ADD,      /* x += in */
    ST_COMBINE_MULTIPLY, /* x *= in */
    ST_COMBINE_SIGMOID,  /* x *= sigmoid(in) */
    ST_COMBINE_COPY,     /* x = in */
} st_combination;

typedef void st_forward_fn(void *context, st_step_shape shape);

/* What a sampler slot must know of a sequence that starts or resumes there. */
typedef struct {
    const int32_t *tokens; /* prompt, then output so far; NULL when it has no penalties */
    uint32_t token_count, prompt_count;
    const st_logit_bias *biases;
    uint32_t bias_count;
} st_sampler_history;

typedef struct {
    st_sampling sampling;
    uint32_t slot;
    uint32_t position; /* of the token being drawn; with seed and choice, it keys the generator */
    /* NULL, or memory from `host_alloc` that is left alone until the draw has ended: token t may be
     * drawn only if bit t % 32 of word t / 32 is set, as one must be. Log-probabilities ignore it.
     */
    const uint32_t *mask;
    /* Draws nothing, and leaves the slot alone: the result is that of `token`. */
    bool scores;
    int32_t token;
} st_sample_request;

enum { ST_TOKEN_NOT_FINITE = -1 };

typedef struct {
    int32_t token; /* ST_TOKEN_NOT_FINITE if any logit was; the slot's last token is then 0 */
    float logprob;
    st_token_logprob top[ST_MAX_TOP_LOGPROBS]; /* likeliest first */
} st_sample_result;

typedef struct {
    uint64_t total_bytes, free_bytes;
} st_memory_info;

typedef struct {
    void (*close)(st_device *device);
    st_memory_info (*memory_info)(st_device *device);

    /* Memory. `alloc` gives the device's, not cleared; `host_alloc` gives host memory that the
     * device can write. `upload`, `download` and every release first wait for the queue. */
    void *(*alloc)(st_device *device, size_t bytes, st_error *error);
    void (*free)(st_device *device, void *memory);
    void *(*host_alloc)(st_device *device, size_t bytes, st_error *error);
    void (*host_free)(st_device *device, void *memory);
    void (*upload)(st_device *device, void *to, const void *from, size_t bytes);
    void (*download)(st_device *device, void *to, const void *from, size_t bytes);

    /* Waiting. `event_wait` may be called on any thread. */
    st_event *(*event_create)(st_device *device);
    void (*event_free)(st_device *device, st_event *event);
    void (*event_record)(st_device *device, st_event *event);
    bool (*event_wait)(st_device *device, st_event *event, st_error *error);
    bool (*finish)(st_device *device, st_error *error);

    /* The spec's tensors are not needed once this returns. */
    st_matrix *(*matrix_create)(st_device *device, const st_matrix_spec *spec, st_error *error);
    void (*matrix_free)(st_device *device, st_matrix *matrix);

    /* Refuses, by name, a shape that the back end cannot run. */
    st_step *(*step_create)(st_device *device, const st_step_spec *spec, st_error *error);
    void (*step_free)(st_step *step);
    /* Makes this the batch that the operations below work on. Put one-row sequences first, then
     * those that verify drafts. */
    st_step_shape (*step_load)(st_step *step, const st_batch_sequence *sequences, uint32_t count);
    /* Lets the back end record `forward` for the shapes that it will replay. Nothing is run. */
    void (*step_record)(st_step *step, st_forward_fn *forward, void *context);
    /* Calls `forward` with the loaded batch's shape, or replays its recording. */
    void (*step_run)(st_step *step, st_forward_fn *forward, void *context);

    /* x[rows][the table's width] = `scale` × the table's row for each token. */
    void (*embed)(st_step *step, void *x, const st_matrix *table, float scale,
                  const st_sampler *sampler);
    /* x[rows][hidden] += the table's row at `first` + each token's position. */
    void (*add_positions)(st_step *step, void *x, const st_matrix *table, uint32_t first);
    /* Projects norm(x), rotates queries and keys, and writes keys and values to the cache. */
    void (*project_qkv)(st_step *step, void *queries, const st_kv_cache *cache,
                        const st_attention_spec *attention, const void *x, const st_matrix *qkv);
    /* Causal attention of queries[rows][heads][head_dim] over the cache. */
    void (*attend)(st_step *step, void *out, const void *queries, const st_kv_cache *cache,
                   const st_attention_spec *attention);
    /* out[outputs][width] = the rows of in[rows][width] that need logits. */
    void (*gather_outputs)(st_step *step, void *out, const void *in, uint32_t width);
    /* x = norm(x), in place. */
    void (*normalize)(st_step *step, void *x, const st_matrix *norm, uint32_t rows);
    /* Changes x[rows][width] by `in`. It serves the layers that no projection fuses. */
    void (*combine)(st_step *step, void *x, const void *in, st_combination how, uint32_t rows,
                    uint32_t width);
    /* x[rows][width] *= factor */
    void (*scale)(st_step *step, void *x, float factor, uint32_t rows, uint32_t width);
    /* out = activation(norm(x) · Wᵀ), where `out` is not `x`. */
    void (*project)(st_step *step, void *out, const void *x, const st_matrix *matrix,
                    st_activation activation, uint32_t rows);
    /* x += in · Wᵀ */
    void (*project_add)(st_step *step, void *x, const void *in, const st_matrix *matrix,
                        uint32_t rows);
    /* out = silu(norm(x) · gateᵀ) * (norm(x) · upᵀ) */
    void (*project_gated)(st_step *step, void *out, const void *x, const st_matrix *gate_up,
                          uint32_t rows);
    /* logits[rows][vocabulary] = norm(x) · Wᵀ. The vocabulary may be any size. */
    void (*project_logits)(st_step *step, float *logits, const void *x, const st_matrix *head,
                           uint32_t rows);
    /* logits[rows][width] = cap × tanh(logits / cap). One that is not finite stays so. */
    void (*cap_logits)(st_step *step, float *logits, float cap, uint32_t rows, uint32_t width);

    st_sampler *(*sampler_create)(st_device *device, uint32_t slots, uint32_t vocabulary,
                                  st_error *error);
    void (*sampler_free)(st_sampler *sampler);
    /* Queued like an operation; needed before a sequence's first draw in a slot. */
    void (*sampler_reset)(st_sampler *sampler, uint32_t slot, const st_sampler_history *history);
    /* Draws from each row of `logits`, which it may overwrite, and counts the token in its slot.
     * Slots that draw are distinct, and `results` is from `host_alloc`. */
    void (*sample)(st_sampler *sampler, st_sample_result *results, float *logits,
                   const st_sample_request *requests, uint32_t count);

    const st_experts_calls *experts;
    const st_recurrent_calls *recurrent;
    const st_drafting_calls *drafting;
    const st_link_calls *link;
    const st_host_store_calls *host_store;
    const st_group_calls *group;
} st_kernels;

/* The first member of each back end's own device. */
struct st_device {
    const st_kernels *kernels;
    const char *backend; /* "cuda-sm90", "cuda" or "cpu" */
    char name[256];      /* the card, or the instruction set and thread count */
    st_dtype dtype;
};

typedef struct {
    st_dtype dtype;
    uint32_t threads;
    const char *instruction_set; /* NULL: the best that the processor has */
} st_cpu_options;

typedef struct {
    st_dtype dtype;
    int ordinal;
    bool portable; /* leave the sm90 tier unused */
    bool migrates; /* leave room for a link, which would make a persistent kernel take two turns */
} st_cuda_options;

st_device *st_cpu_open(st_cpu_options options, st_error *error);

/* All load the driver, and all work in a build or on a machine without it: they say so. */
uint32_t st_cuda_count(st_error *why_none);
uint64_t st_cuda_least_memory(void); /* the bytes on the smallest card, or 0 */
st_device *st_cuda_open(st_cuda_options options, st_error *error);
