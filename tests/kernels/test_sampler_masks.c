/* Masks and scores, against plain draws from logits that were changed to the same effect. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/rig.h"

enum { ROWS = 84, FEW_ROWS = 14, TOP = 3 }; /* ROWS takes more than one launch on CUDA */

static const st_sampling SETTINGS[] = {
    {.temperature = 0, .top_p = 1, .repetition_penalty = 1},
    {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
    {.temperature = 0.7F, .top_p = 0.8F, .repetition_penalty = 1},
    {.temperature = 2, .top_p = 1, .top_k = 5, .repetition_penalty = 1},
    {.temperature = 1, .top_p = 1, .min_p = 0.2F, .repetition_penalty = 1},
    {.temperature = 1, .top_p = 0.9F, .presence_penalty = -2, .repetition_penalty = 2},
    {.temperature = 0, .top_p = 1, .frequency_penalty = 2, .repetition_penalty = 1},
};

typedef struct {
    rig *r;
    st_device *device;
    st_sampler *sampler;
    uint32_t vocabulary, rows;
    float *logits, *on_device;
    uint32_t *masks;
    st_sample_request requests[ROWS];
    st_sample_result *results;
} table;

static float *row_of(const table *t, size_t row) {
    return t->logits + row * t->vocabulary;
}

static uint32_t *mask_of(const table *t, size_t row) {
    return t->masks + row * ST_CEIL_DIV(t->vocabulary, 32);
}

static bool allows(const table *t, uint32_t row, uint32_t token) {
    return !t->requests[row].mask || mask_of(t, row)[token / 32] >> token % 32 & 1;
}

/* Token 0 is in every history, and has a bias that would win were it not masked. */
static void reset_slots(table *t) {
    static const int32_t SEEN[] = {0, 1, 0, 2};
    static const st_logit_bias BIAS = {0, 100};
    for (uint32_t row = 0; row < t->rows; row++) {
        st_sampler_history history = {0};
        if (row % ST_COUNT(SETTINGS) >= 5)
            history = (st_sampler_history){SEEN, 4, 1, &BIAS, t->requests[row].mask != NULL};
        t->device->kernels->sampler_reset(t->sampler, row, &history);
    }
}

static st_sample_result *sample(table *t) {
    const st_kernels *kernels = t->device->kernels;
    kernels->upload(t->device, t->on_device, t->logits, sizeof(float) * t->rows * t->vocabulary);
    kernels->sample(t->sampler, t->results, t->on_device, t->requests, t->rows);
    rig_finish(t->r, t->device);
    return st_copy(t->results, t->rows, sizeof *t->results);
}

static double true_logprob(const table *t, uint32_t row, int32_t token) {
    double total = 0;
    for (uint32_t i = 0; i < t->vocabulary; i++)
        total += exp((double)row_of(t, row)[i]);
    return row_of(t, row)[token] - log(total);
}

static void expect_logprobs(const table *t, uint32_t row, const st_sample_result *got,
                            const st_sample_result *plain) {
    if (got->token < 0 || !(fabs(got->logprob - true_logprob(t, row, got->token)) < 1e-4) ||
        memcmp(got->top, plain->top, TOP * sizeof *got->top) != 0) /* NOLINT(*-memory-comparison) */
        rig_fail(t->r, t->device, "vocabulary %u: row %u has other log-probabilities",
                 t->vocabulary, row);
}

/* From one token in the last place, to half of them. Bits past the vocabulary are set. */
static void set_masks(table *t) {
    static const uint32_t ONE_IN[] = {0, UINT32_MAX, 2, 5000, 40};
    for (uint32_t row = 0; row < t->rows; row++) {
        uint32_t *mask = mask_of(t, row), one_in = ONE_IN[row % ST_COUNT(ONE_IN)];
        memset(mask, 0, ST_CEIL_DIV(t->vocabulary, 32) * sizeof *mask);
        for (uint32_t token = 1; one_in && token < ST_ROUND_UP(t->vocabulary, 32); token++)
            if (token + 1 >= t->vocabulary || st_random_bits(row, token) % one_in == 0)
                mask[token / 32] |= 1U << token % 32;
        t->requests[row].mask = one_in ? mask : NULL;
    }
}

static void check_masks(table *t) {
    reset_slots(t);
    st_sample_result *plain = sample(t);
    set_masks(t);
    reset_slots(t);
    st_sample_result *masked = sample(t);
    for (uint32_t row = 0; row < t->rows; row++)
        expect_logprobs(t, row, &masked[row], &plain[row]);

    for (uint32_t row = 0; row < t->rows; row++) {
        for (uint32_t token = 0; token < t->vocabulary; token++)
            row_of(t, row)[token] -= allows(t, row, token) ? 0 : 1e6F;
        t->requests[row].mask = NULL;
    }
    reset_slots(t);
    st_sample_result *lowered = sample(t);
    for (uint32_t row = 0; row < t->rows; row++)
        if (masked[row].token != lowered[row].token)
            rig_fail(t->r, t->device, "vocabulary %u: row %u drew %d, not %d", t->vocabulary, row,
                     masked[row].token, lowered[row].token);
    free(plain);
    free(masked);
    free(lowered);
}

static void check_extremes(table *t) {
    set_masks(t);
    reset_slots(t);
    for (uint32_t row = 0; row < t->rows; row++)
        t->requests[row].sampling.temperature = 3e38F;
    row_of(t, 1)[0] = NAN; /* masked, but the model has failed all the same */
    st_sample_result *drawn = sample(t);
    for (uint32_t row = 0; row < t->rows; row++) {
        uint32_t token = (uint32_t)drawn[row].token;
        if (row == 1 ? drawn[row].token != ST_TOKEN_NOT_FINITE
                     : token >= t->vocabulary || !allows(t, row, token))
            rig_fail(t->r, t->device, "vocabulary %u: row %u drew %d", t->vocabulary, row,
                     drawn[row].token);
    }
    free(drawn);
}

/* All rows but one score, in the slot of the one that draws. Its penalty would show a count. */
static void check_scores(table *t) {
    enum { DRAWER = 6 };
    row_of(t, DRAWER)[3] = 10;
    row_of(t, DRAWER)[4] = 7;
    reset_slots(t);
    st_sample_result *plain = sample(t);
    for (uint32_t row = 0; row < t->rows; row++) {
        t->requests[row].slot = DRAWER;
        t->requests[row].scores = row != DRAWER;
        t->requests[row].token = row % 2 ? 3 : (int32_t)(t->vocabulary - 1 - row % t->vocabulary);
    }
    row_of(t, 2)[1] = INFINITY;
    reset_slots(t);
    for (int round = 0; round < 3; round++) {
        st_sample_result *scored = sample(t);
        for (uint32_t row = 0; row < t->rows; row++) {
            int32_t wanted = row != DRAWER ? t->requests[row].token : round < 2 ? 3 : 4;
            if (scored[row].token != (row == 2 ? ST_TOKEN_NOT_FINITE : wanted))
                rig_fail(t->r, t->device, "vocabulary %u, round %d: row %u has token %d",
                         t->vocabulary, round, row, scored[row].token);
            else if (row != 2 && round == 0)
                expect_logprobs(t, row, &scored[row], &plain[row]);
        }
        free(scored);
    }
    free(plain);
}

static void with_table(rig *r, uint32_t vocabulary, uint32_t rows, void (*check)(table *)) {
    st_device *device = r->devices[1];
    const st_kernels *kernels = device->kernels;
    st_error error;
    size_t count = (size_t)rows * vocabulary;
    table t = {.r = r, .device = device, .vocabulary = vocabulary, .rows = rows};
    t.logits = st_alloc(count, sizeof(float));
    t.sampler = kernels->sampler_create(device, rows, vocabulary, &error);
    t.on_device = kernels->alloc(device, count * sizeof(float), &error);
    t.masks =
        kernels->host_alloc(device, rows * sizeof(uint32_t) * ST_CEIL_DIV(vocabulary, 32), &error);
    t.results = kernels->host_alloc(device, rows * sizeof *t.results, &error);
    cr_assert(t.sampler && t.on_device && t.masks && t.results, "%s", error.message);
    for (size_t i = 0; i < count; i++)
        t.logits[i] = roundf(rig_signed(r) * 4096) / 1024;
    for (uint32_t row = 0; row < rows; row++) {
        t.requests[row] = (st_sample_request){
            .sampling = SETTINGS[row % ST_COUNT(SETTINGS)], .slot = row, .position = row};
        t.requests[row].sampling.logprobs = TOP;
    }
    check(&t);
    kernels->sampler_free(t.sampler);
    kernels->free(device, t.on_device);
    kernels->host_free(device, t.masks);
    kernels->host_free(device, t.results);
    free(t.logits);
}

/* The sampler uses no 16-bit type, so one run will do. */
static void for_vocabularies(rig *r, const char *label, void (*check)(table *)) {
    if (r->dtype != ST_DTYPE_BF16)
        return;
    rig_label(r, "%s", label);
    with_table(r, 7, ROWS, check);
    with_table(r, 4097, ROWS, check);
    with_table(r, 128256, FEW_ROWS, check);
}

static void sample_within_masks(rig *r) {
    for_vocabularies(r, "masks", check_masks);
}
EVERY_BACK_END(sample_within_masks)

static void sample_within_masks_briefly(rig *r) {
    with_table(r, 4097, FEW_ROWS, check_masks);
}
BOTH_TIERS(sample_within_masks_briefly)

static void sample_within_masks_at_any_temperature(rig *r) {
    for_vocabularies(r, "hot masks", check_extremes);
}
EVERY_BACK_END(sample_within_masks_at_any_temperature)

static void sample_scores_without_drawing(rig *r) {
    for_vocabularies(r, "scores", check_scores);
}
EVERY_BACK_END(sample_scores_without_drawing)
