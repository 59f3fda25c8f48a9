/* The sampler, against a model of it that sorts in double precision. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/rig.h"

enum { SLOTS = 200 };

static const uint32_t VOCABULARIES[] = {7, 1003, 4097, 128256};
static const st_sampling PLAIN = {
    .temperature = 1, .top_p = 1, .repetition_penalty = 1, .logprobs = -1};

/* One device's sampler, with `rows` of logits that start alike. */
typedef struct {
    rig *r;
    st_device *device;
    st_sampler *sampler;
    uint32_t vocabulary, rows;
    float *logits, *on_device;
    st_sample_request requests[SLOTS];
    st_sample_result *results;
} bench;

static bench bench_open(rig *r, st_device *device, uint32_t vocabulary, uint32_t rows) {
    const st_kernels *kernels = device->kernels;
    st_error error;
    bench b = {.r = r, .device = device, .vocabulary = vocabulary, .rows = rows};
    b.logits = st_alloc((size_t)rows * vocabulary, sizeof(float));
    b.sampler = kernels->sampler_create(device, SLOTS, vocabulary, &error);
    b.on_device = kernels->alloc(device, sizeof(float) * rows * vocabulary, &error);
    b.results = kernels->host_alloc(device, SLOTS * sizeof *b.results, &error);
    cr_assert(b.sampler && b.on_device && b.results, "%s", error.message);
    for (uint32_t row = 0; row < rows; row++) {
        b.requests[row] =
            (st_sample_request){.sampling = PLAIN, .slot = SLOTS - 1 - row, .position = row};
        kernels->sampler_reset(b.sampler, b.requests[row].slot, &(st_sampler_history){0});
    }
    return b;
}

static void bench_close(bench *b) {
    b->device->kernels->sampler_free(b->sampler);
    b->device->kernels->free(b->device, b->on_device);
    b->device->kernels->host_free(b->device, b->results);
    free(b->logits);
}

static float *row_of(const bench *b, size_t row) {
    return b->logits + row * b->vocabulary;
}

/* Bell-shaped, and on a grid, so that gaps are exact and ties are common. */
static void fill(bench *b, float spread) {
    for (uint32_t token = 0; token < b->vocabulary; token++) {
        float bell = rig_signed(b->r) + rig_signed(b->r) + rig_signed(b->r);
        b->logits[token] = roundf(bell * spread * 4096) / 4096;
    }
    for (uint32_t row = 1; row < b->rows; row++)
        memcpy(row_of(b, row), b->logits, b->vocabulary * sizeof(float));
}

static void draw(bench *b) {
    const st_kernels *kernels = b->device->kernels;
    memset(b->results, 0x7F, SLOTS * sizeof *b->results);
    kernels->upload(b->device, b->on_device, b->logits, sizeof(float) * b->rows * b->vocabulary);
    kernels->sample(b->sampler, b->results, b->on_device, b->requests, b->rows);
    rig_finish(b->r, b->device);
    for (uint32_t row = 0; row < SLOTS; row++) {
        int32_t token = b->results[row].token;
        if (row < b->rows ? token < -1 || token >= (int32_t)b->vocabulary : token != 0x7F7F7F7F)
            cr_assert_fail("%s: row %u of %u has token %d", b->r->label, row, b->rows, token);
    }
}

static void expect_token(const bench *b, uint32_t row, int32_t token) {
    if (b->results[row].token != token)
        rig_fail(b->r, b->device, "vocabulary %u: row %u drew %d, not %d", b->vocabulary, row,
                 b->results[row].token, token);
}

/* The sampler uses no 16-bit type and no inner loop of an instruction set, so one run will do. */
static void for_vocabularies(rig *r, size_t count, uint32_t rows, void (*check)(bench *)) {
    for (size_t i = 0; i < count && r->dtype == ST_DTYPE_BF16; i++) {
        bench b = bench_open(r, r->devices[1], VOCABULARIES[i], rows);
        check(&b);
        bench_close(&b);
    }
}

typedef struct {
    int32_t token;
    double logit, probability;
} entry;

static int likelier_first(const void *left, const void *right) {
    const entry *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1) : a->token - b->token;
}

static void normalize(entry *entries, uint32_t kept, uint32_t count) {
    double total = 0;
    for (uint32_t i = 0; i < kept; i++)
        total += entries[i].probability;
    for (uint32_t i = 0; i < count; i++)
        entries[i].probability = i < kept ? entries[i].probability / total : 0;
}

/* The first row's distribution, likeliest first. To be freed. */
static entry *distribution(const bench *b, st_sampling sampling) {
    uint32_t count = b->vocabulary, kept = 0;
    entry *entries = st_alloc(count, sizeof *entries);
    for (uint32_t token = 0; token < count; token++)
        entries[token] = (entry){(int32_t)token, b->logits[token], 0};
    qsort(entries, count, sizeof *entries, likelier_first);
    for (uint32_t i = 0; i < count; i++) {
        entries[i].probability = exp((entries[i].logit - entries[0].logit) / sampling.temperature);
        kept += entries[i].probability >= sampling.min_p;
    }
    kept = sampling.top_k ? ST_MIN(kept, sampling.top_k) : kept;
    normalize(entries, kept, count);
    uint32_t nucleus = 0;
    for (double mass = 0; nucleus < kept && (mass < sampling.top_p || sampling.top_p == 1);)
        mass += entries[nucleus++].probability;
    normalize(entries, nucleus, count);
    return entries;
}

static uint32_t place_of(const entry *entries, int32_t token) {
    uint32_t place = 0;
    while (entries[place].token != token)
        place++;
    return place;
}

static void check_limits(bench *b) {
    rig_label(b->r, "limits");
    fill(b, 1);
    uint32_t tied = b->vocabulary / 2, last = b->vocabulary - 1;
    for (uint32_t row = 0; row < b->rows; row++) {
        row_of(b, row)[tied] = row_of(b, row)[last] = 4;
        b->requests[row].sampling.temperature = row < 8 ? 0 : 1;
    }
    row_of(b, 1)[last] = 4.5F;
    row_of(b, 2)[last] = NAN;
    row_of(b, 3)[0] = INFINITY;
    row_of(b, 4)[tied] = -INFINITY;
    for (uint32_t token = 0; token < b->vocabulary; token++) {
        row_of(b, 5)[token] = token == 1 ? -0.0F : token == last ? 0.0F : -1;
        row_of(b, 6)[token] = NAN;
        row_of(b, 7)[token] = row_of(b, 13)[token] = token == tied ? 3e38F : -3e38F;
    }
    b->requests[8].sampling.temperature = 1e-40F;
    b->requests[9].sampling.top_p = 1e-9F;
    b->requests[10].sampling.top_k = 1;
    b->requests[11].sampling.min_p = 1;
    row_of(b, 11)[last] = 3.999F;
    b->requests[12].sampling = (st_sampling){1, 0, 1, 0.9F, 0, 5, 0, 0, 1, 3};
    row_of(b, 12)[0] = NAN;
    b->requests[13].sampling.top_p = 0.9F;
    b->requests[14].sampling.top_k = UINT32_MAX;
    b->requests[14].position = b->requests[15].position;
    draw(b);
    const int32_t t = (int32_t)tied, bad = ST_TOKEN_NOT_FINITE;
    const int32_t expected[] = {t, (int32_t)last, bad, bad, bad, 1, bad, t, t, t, t, t, bad, t};
    for (uint32_t row = 0; row < ST_COUNT(expected); row++)
        expect_token(b, row, expected[row]);
    expect_token(b, 14, b->results[15].token);
}

static void sample_limits_ties_and_nan(rig *r) {
    for_vocabularies(r, ST_COUNT(VOCABULARIES), 16, check_limits);
}
EVERY_BACK_END(sample_limits_ties_and_nan)

/* For the race check. These rows have every kind of cutoff, penalties and log-probabilities. */
static void sample_briefly(rig *r) {
    bench b = bench_open(r, r->devices[1], 4097, 16);
    check_limits(&b);
    bench_close(&b);
}
BOTH_TIERS(sample_briefly)

static void expect_logprob(const bench *b, uint32_t row, float got, const entry *expected) {
    if (!(fabs(got - log(expected->probability)) < 2e-5))
        rig_fail(b->r, b->device, "vocabulary %u: row %u gives token %d %.7f, not %.7f",
                 b->vocabulary, row, expected->token, got, log(expected->probability));
}

static void check_logprobs(bench *b) {
    rig_label(b->r, "log-probabilities");
    fill(b, 3);
    entry *raw = distribution(b, PLAIN);
    st_logit_bias bias = {raw[b->vocabulary - 1].token, 100};
    b->device->kernels->sampler_reset(b->sampler, b->requests[5].slot,
                                      &(st_sampler_history){.biases = &bias, .bias_count = 1});
    for (uint32_t row = 0; row < b->rows; row++) {
        b->requests[row].sampling.logprobs = (int32_t)row;
        b->requests[row].sampling.temperature = (float)(row % 3);
    }
    draw(b);
    expect_token(b, 5, bias.token);
    for (uint32_t row = 0; row < b->rows; row++) {
        const st_sample_result *result = &b->results[row];
        expect_logprob(b, row, result->logprob, &raw[place_of(raw, result->token)]);
        for (uint32_t i = 0; i < row; i++) {
            int32_t token = i < b->vocabulary ? raw[i].token : -1;
            if (result->top[i].token != token)
                rig_fail(b->r, b->device, "vocabulary %u: row %u has %d in place %u, not %d",
                         b->vocabulary, row, result->top[i].token, i, token);
            else if (token >= 0)
                expect_logprob(b, row, result->top[i].logprob, &raw[i]);
        }
    }
    free(raw);
}

static void sample_logprobs_are_of_raw_logits(rig *r) {
    for_vocabularies(r, ST_COUNT(VOCABULARIES), ST_MAX_TOP_LOGPROBS + 1, check_logprobs);
}
EVERY_BACK_END(sample_logprobs_are_of_raw_logits)

/* Every setting here is a short binary fraction, so the sums are exact. */
static int32_t best_adjusted(const bench *b, const st_sampling *sampling,
                             const st_sampler_history *history) {
    double *logits = st_alloc(b->vocabulary, sizeof *logits);
    uint32_t *counts = st_alloc(b->vocabulary, sizeof *counts), best = 0;
    bool *seen = st_alloc(b->vocabulary, sizeof *seen);
    for (uint32_t i = 0; i < history->bias_count; i++)
        logits[history->biases[i].token] = history->biases[i].bias;
    for (uint32_t i = 0; history->tokens && i < history->token_count; i++) {
        seen[history->tokens[i]] = true;
        counts[history->tokens[i]] += i >= history->prompt_count;
    }
    for (uint32_t token = 0; token < b->vocabulary; token++) {
        double logit = logits[token] + b->logits[token], penalty = sampling->repetition_penalty;
        if (seen[token])
            logit = logit > 0 ? logit / penalty : logit * penalty;
        logits[token] = logit - (double)sampling->frequency_penalty * counts[token] -
                        (counts[token] ? sampling->presence_penalty : 0);
        best = logits[token] > logits[best] ? token : best;
    }
    free(logits);
    free(counts);
    free(seen);
    return (int32_t)best;
}

enum { PENALTY_ROWS = 6, PENALTY_STEPS = 12, LONGEST_HISTORY = 2500 };

typedef struct {
    int32_t tokens[LONGEST_HISTORY + PENALTY_STEPS];
    st_logit_bias biases[ST_MAX_LOGIT_BIASES];
    st_sampler_history history;
} penalized;

static void start_penalized(bench *b, uint32_t row, penalized *p, uint32_t kind) {
    static const struct {
        float presence, frequency, repetition;
        uint32_t tokens, prompt, biases;
    } KINDS[PENALTY_ROWS] = {{0, 0, 2, 40, 40, 0},
                             {0.5F, 0, 1, 40, 20, 0},
                             {0, 0.125F, 1, LONGEST_HISTORY, 1000, 3},
                             {-0.25F, 0.25F, 0.5F, 1000, 961, ST_MAX_LOGIT_BIASES},
                             {0, 0, 1, 0, 0, 500},
                             {0, 0, 1, 0, 0, 0}};
    st_sampling *sampling = &b->requests[row].sampling;
    *sampling = (st_sampling){.temperature = (float)(row % 2), .top_p = 1e-9F, .logprobs = -1};
    sampling->presence_penalty = KINDS[kind].presence;
    sampling->frequency_penalty = KINDS[kind].frequency;
    sampling->repetition_penalty = KINDS[kind].repetition;
    p->history = (st_sampler_history){KINDS[kind].tokens ? p->tokens : NULL, KINDS[kind].tokens,
                                      KINDS[kind].prompt, p->biases, KINDS[kind].biases};
    /* Only the likeliest tokens can show that they were adjusted. */
    entry *order = distribution(b, PLAIN);
    for (uint32_t i = 0; i < p->history.token_count; i++)
        p->tokens[i] = order[rig_below(b->r, ST_MIN(b->vocabulary, KINDS[kind].tokens))].token;
    for (uint32_t i = 0; i < p->history.bias_count; i++)
        p->biases[i] = (st_logit_bias){order[rig_below(b->r, ST_MIN(b->vocabulary, 2000))].token,
                                       roundf(rig_signed(b->r) * 64) / 64};
    free(order);
    b->device->kernels->sampler_reset(b->sampler, b->requests[row].slot, &p->history);
}

/* In each round every slot passes to a sequence of another kind. */
static void check_penalties(bench *b) {
    penalized *rows = st_alloc(PENALTY_ROWS, sizeof *rows);
    for (uint32_t round = 0; round < (b->vocabulary < 10000 ? PENALTY_ROWS : 1); round++) {
        fill(b, 1);
        for (size_t i = 0; round % 2 && i < (size_t)b->rows * b->vocabulary; i++)
            b->logits[i] -= 3;
        for (uint32_t row = 0; row < PENALTY_ROWS; row++)
            start_penalized(b, row, &rows[row], (row + round) % PENALTY_ROWS);
        for (uint32_t step = 0; step < PENALTY_STEPS; step++) {
            rig_label(b->r, "penalties, round %u, step %u", round, step);
            draw(b);
            for (uint32_t row = 0; row < PENALTY_ROWS; row++) {
                st_sampler_history *history = &rows[row].history;
                expect_token(b, row, best_adjusted(b, &b->requests[row].sampling, history));
                rows[row].tokens[history->token_count++] = b->results[row].token;
            }
        }
    }
    free(rows);
}

static void sample_with_biases_and_penalties(rig *r) {
    for_vocabularies(r, ST_COUNT(VOCABULARIES), PENALTY_ROWS, check_penalties);
}
EVERY_BACK_END(sample_with_biases_and_penalties)

/* Pearson's test, over runs of tokens that each expect 40 draws. */
static void expect_fit(const bench *b, const entry *entries, const uint32_t *counts, double draws) {
    double statistic = 0, expected = 0, seen = 0, cells = 0;
    for (uint32_t i = 0; i < b->vocabulary; i++) {
        if (entries[i].probability == 0 && counts[entries[i].token] > 0)
            rig_fail(b->r, b->device, "drew token %d, which is cut off", entries[i].token);
        expected += entries[i].probability * draws;
        seen += counts[entries[i].token];
        if (expected >= 40 || (i + 1 == b->vocabulary && expected >= 5)) {
            statistic += (seen - expected) * (seen - expected) / expected;
            cells++;
            expected = seen = 0;
        }
    }
    if (!(statistic < cells + 5 * sqrt(2 * cells) + 5))
        rig_fail(b->r, b->device, "vocabulary %u: chi-squared is %.1f over %.0f cells",
                 b->vocabulary, statistic, cells);
}

static void check_distributions(bench *b) {
    static const st_sampling SETTINGS[] = {
        {.temperature = 1, .top_p = 1},
        {.temperature = 0.5F, .top_p = 0.8F},
        {.temperature = 2, .top_p = 1, .top_k = 5},
        {.temperature = 0.7F, .top_p = 1, .min_p = 0.1F},
        {.temperature = 1.5F, .top_p = 0.7F, .top_k = 40, .min_p = 0.05F},
    };
    const uint32_t rounds = b->vocabulary < 100 ? 40 : 10;
    for (size_t i = 0; i < ST_COUNT(SETTINGS); i++) {
        rig_label(b->r, "distribution %zu", i);
        fill(b, b->vocabulary < 100 ? 1 : 2);
        uint32_t *counts = st_alloc(b->vocabulary, sizeof *counts);
        for (uint32_t round = 0; round < rounds; round++) {
            /* Neighbouring seeds, choices and positions must all be independent. */
            for (uint32_t row = 0; row < b->rows; row++) {
                st_sample_request *request = &b->requests[row];
                request->sampling = SETTINGS[i];
                request->sampling.logprobs = -1;
                request->sampling.seed = round + 100 * i;
                request->sampling.choice = row % 10;
                request->position = row / 10;
            }
            draw(b);
            for (uint32_t row = 0; row < b->rows; row++)
                counts[ST_MAX(b->results[row].token, 0)]++;
        }
        entry *entries = distribution(b, SETTINGS[i]);
        expect_fit(b, entries, counts, (double)rounds * b->rows);
        free(entries);
        free(counts);
    }
}

static void sample_fits_the_distribution(rig *r) {
    for_vocabularies(r, 3, SLOTS, check_distributions);
}
EVERY_BACK_END(sample_fits_the_distribution)

/* With the same noise, a token that is drawn from the whole row is drawn again exactly when a
 * cutoff keeps it. So cutoffs set just either side of it show where they fall, to the token. */
static void check_cutoffs_around(bench *b, const entry *entries, st_sampling sampling) {
    for (uint32_t row = 0; row < b->rows; row++)
        b->requests[row] = (st_sample_request){.sampling = sampling, .slot = row};
    draw(b);
    uint32_t place = place_of(entries, b->results[0].token);
    if (place == 0 || entries[place].probability < 2e-6)
        return;
    uint32_t wider = ST_MIN(place + 100, b->vocabulary);
    double before = 0, within = 0, half = entries[place].probability / 2;
    for (uint32_t i = 0; i < wider; i++) {
        before += i < place ? entries[i].probability : 0;
        within += entries[i].probability;
    }
    for (uint32_t keep = 0; keep < 2; keep++) {
        double mass = keep ? before + half : before - half;
        b->requests[keep].sampling.top_k = place + keep;
        b->requests[2 + keep].sampling.top_p = (float)mass;
        b->requests[4 + keep].sampling.top_k = wider;
        b->requests[4 + keep].sampling.top_p = (float)(mass / within);
    }
    draw(b);
    for (uint32_t row = 0; row < b->rows; row += 2) {
        expect_token(b, row + 1, entries[place].token);
        if (place_of(entries, b->results[row].token) >= place)
            rig_fail(b->r, b->device, "vocabulary %u: row %u drew %d, past the cutoff before %u",
                     b->vocabulary, row, b->results[row].token, place);
    }
}

static void check_cutoffs(bench *b) {
    static const float SPREADS[] = {0, 0.001F, 1, 4};
    for (size_t i = 0; i < ST_COUNT(SPREADS); i++) {
        fill(b, SPREADS[i]);
        st_sampling sampling = PLAIN;
        sampling.temperature = 0.8F;
        entry *entries = distribution(b, sampling);
        for (sampling.seed = 0; sampling.seed < (b->vocabulary < 10000 ? 12 : 3); sampling.seed++) {
            rig_label(b->r, "cutoffs, spread %g, seed %d", SPREADS[i], (int)sampling.seed);
            check_cutoffs_around(b, entries, sampling);
        }
        free(entries);
    }
}

static void sample_cuts_off_at_the_right_token(rig *r) {
    for_vocabularies(r, ST_COUNT(VOCABULARIES), 6, check_cutoffs);
}
EVERY_BACK_END(sample_cuts_off_at_the_right_token)

static void vary_requests(bench *b) {
    for (uint32_t row = 0; row < b->rows; row++) {
        st_sampling *sampling = &b->requests[row].sampling;
        sampling->seed = st_random_bits(1, row);
        sampling->temperature = row % 7 ? 0.8F : 0;
        sampling->top_p = row % 2 ? 0.95F : 1;
        sampling->top_k = row % 3 ? 0 : 50;
        sampling->min_p = row % 5 ? 0 : 0.02F;
    }
}

static void check_keys(bench *b) {
    rig_label(b->r, "seeds");
    fill(b, 1);
    vary_requests(b);
    draw(b);
    bench alone = bench_open(b->r, b->device, b->vocabulary, 1);
    memcpy(alone.logits, b->logits, b->vocabulary * sizeof(float));
    for (uint32_t row = 0; row < b->rows; row += 9) {
        alone.requests[0].sampling = b->requests[row].sampling;
        alone.requests[0].position = b->requests[row].position;
        draw(&alone);
        expect_token(&alone, 0, b->results[row].token);
    }
    bench_close(&alone);

    /* Seed 0, and then each bit alone. On a flat row two seeds agree once in a vocabulary. */
    fill(b, 0);
    for (uint32_t row = 0; row < b->rows; row++) {
        b->requests[row] = (st_sample_request){.sampling = PLAIN, .slot = row};
        b->requests[row].sampling.seed = row < 64 ? 1ULL << row : 0;
    }
    draw(b);
    for (uint32_t bit = 0; bit < 64 && b->vocabulary > 4096; bit++)
        if (b->results[bit].token == b->results[64].token)
            rig_fail(b->r, b->device, "bit %u of the seed changes nothing", bit);
}

static void sample_depends_on_the_seed_and_not_the_batch(rig *r) {
    for_vocabularies(r, 3, 170, check_keys);
}
EVERY_BACK_END(sample_depends_on_the_seed_and_not_the_batch)

/* Rounding can swap two scores that are within about 1e-5, which is as rare. */
static void check_against_cpu(bench *b) {
    rig_label(b->r, "beside the CPU");
    bench cpu = bench_open(b->r, b->r->devices[ORACLE], b->vocabulary, b->rows);
    for (size_t i = 0; i < (size_t)b->rows * b->vocabulary; i++)
        cpu.logits[i] = b->logits[i] = rig_signed(b->r) * (float)(1 + i / b->vocabulary % 11);
    vary_requests(b);
    vary_requests(&cpu);
    draw(b);
    draw(&cpu);
    for (uint32_t row = 0; row < b->rows; row++)
        expect_token(b, row, cpu.results[row].token);
    bench_close(&cpu);
}

static void same_as_cpu(rig *r) {
    for_vocabularies(r, ST_COUNT(VOCABULARIES), SLOTS, check_against_cpu);
}

Test(cuda, sample_draws_what_the_cpu_draws) {
    rig_run(CUDA_PORTABLE, same_as_cpu);
}

Test(cuda_sm90, sample_draws_what_the_cpu_draws) {
    rig_run(CUDA_SM90, same_as_cpu);
}
