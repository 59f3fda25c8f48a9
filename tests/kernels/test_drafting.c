/* The calls of kernels/drafting.h. */
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/fixtures.h"

static const geometry MODEL = {200, 64, 1001, 1, 1, 64, 16, .source = NATIVE, .viewed = true};

typedef struct {
    steps step;
    batch work;
    mirror out, in, places;
    const uint32_t *to_rows, *from_rows;
    uint32_t rows, width;
    weights head;
} call;

static call begin(rig *r, const geometry *model, uint32_t rows) {
    call c = {.work = batch_create(r, model, (sequence_group[]){{1, 0, rows, 0}, {0}}, 0),
              .rows = rows};
    c.step = steps_create(r, model, &c.work);
    return c;
}

static void end(const rig *r, call *c) {
    mirror_free(r, &c->out);
    mirror_free(r, &c->in);
    steps_free(r, &c->step);
    batch_free(&c->work);
}

static uint32_t *shuffled(rig *r, uint32_t count) {
    uint32_t *numbers = st_alloc(count, sizeof *numbers);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = rig_below(r, i + 1);
        numbers[i] = numbers[other];
        numbers[other] = i;
    }
    return numbers;
}

/* Into the right half of each row, from the middle third of another. */
static void copy(const rig *r, uint32_t d, void *context) {
    const call *c = context;
    r->devices[d]->kernels->drafting->copy_rows(
        c->step.on[d], (st_rows){(uint16_t *)c->out.at[d] + c->width, 2 * c->width, c->to_rows},
        (st_rows){(uint16_t *)c->in.at[d] + c->width, 3 * c->width, c->from_rows}, c->rows,
        c->width);
}

static void drafters_copy_rows(rig *r) {
    static const uint32_t SIZES[][2] = {{1, 4104}, {7, 200}, {500, 8}, {1001, 24}};
    for (size_t i = 0; i < 4 * ST_COUNT(SIZES); i++) {
        call c = begin(r, &MODEL, SIZES[i / 4][0]);
        uint32_t *to_rows = shuffled(r, c.rows), *from_rows = shuffled(r, c.rows);
        c.width = SIZES[i / 4][1];
        c.to_rows = i & 1 ? to_rows : NULL;
        c.from_rows = i & 2 ? from_rows : NULL;
        c.out = rows_create(r, "to", r->dtype, &c.step, 2UL * c.width, c.rows, c.rows);
        c.in = rows_create(r, "from", r->dtype, &c.step, 3UL * c.width, c.rows, c.rows);
        mirror_randomize(r, &c.out, 0, c.out.written, 3);
        mirror_randomize(r, &c.in, 0, c.in.written, 3);
        rig_label(r, "%u rows of %u, lists %zu", c.rows, c.width, i % 4);
        rig_check(r, copy, &c, (mirror *[]){&c.in, NULL}, (mirror *[]){&c.out, NULL},
                  (tolerance){0});
        free(to_rows);
        free(from_rows);
        end(r, &c);
    }
}
EVERY_BACK_END(drafters_copy_rows)

static void spread(const rig *r, uint32_t d, void *context) {
    const call *c = context;
    r->devices[d]->kernels->drafting->spread_logits(c->step.on[d], c->out.at[d], MODEL.vocabulary,
                                                    c->in.at[d], c->places.at[d], c->width,
                                                    c->rows);
}

static void drafters_spread_logits(rig *r) {
    for (uint32_t width = 1; width < 2000; width *= 35) {
        call c = begin(r, &MODEL, 3);
        c.width = width;
        c.out = rows_create(r, "out", ST_DTYPE_FP32, &c.step, MODEL.vocabulary, c.rows, c.rows);
        c.in = rows_create(r, "in", ST_DTYPE_FP32, &c.step, width, c.rows, c.rows);
        c.places = mirror_create(r, "places", ST_DTYPE_FP32, 1, MODEL.vocabulary, 0);
        mirror_randomize(r, &c.in, 0, c.in.written, 30);
        uint32_t *places = shuffled(r, ST_MAX(width, MODEL.vocabulary));
        for (uint32_t token = 0; token < MODEL.vocabulary; token++)
            ((int32_t *)c.places.start)[token] =
                places[token] < width ? (int32_t)places[token] : -1;
        rig_label(r, "%u logits", width);
        rig_check(r, spread, &c, (mirror *[]){&c.in, &c.places, NULL}, (mirror *[]){&c.out, NULL},
                  (tolerance){0});
        free(places);
        mirror_free(r, &c.places);
        end(r, &c);
    }
}
EVERY_BACK_END(drafters_spread_logits)

static void project_whole(const rig *r, uint32_t d, void *context) {
    const call *c = context;
    r->devices[d]->kernels->project_logits(c->step.on[d], c->out.at[d], c->in.at[d], c->head.on[d],
                                           c->rows);
}

static void project_view(const rig *r, uint32_t d, void *context) {
    const call *c = context;
    st_device *device = r->devices[d];
    st_matrix *view = device->kernels->drafting->view_without_norm(device, c->head.on[d]);
    device->kernels->project_logits(c->step.on[d], c->out.at[d], c->in.at[d], view, c->rows);
    device->kernels->drafting->view_free(device, view);
}

static void drafters_share_an_output_layer(rig *r) {
    static const weight_form FORMS[] = {{0}, FORM(FP8, 1, 0, FP32)};
    for (size_t i = 0; i < 2 * ST_COUNT(FORMS); i++) {
        geometry model = MODEL;
        model.form = FORMS[i / 2];
        call c = begin(r, &model, i % 2 ? 2 : 19);
        c.head = weights_create(r, &model, HEAD);
        c.out = rows_create(r, "logits", ST_DTYPE_FP32, &c.step, model.vocabulary, c.rows, c.rows);
        c.in = rows_create(r, "x", r->dtype, &c.step, model.hidden, c.rows, c.rows);
        mirror_randomize(r, &c.in, 0, c.in.written, 1);
        operation_fn *const BOTH[] = {project_view, project_whole};
        for (size_t which = 0; which < ST_COUNT(BOTH); which++) {
            rig_label(r, "%u rows, form %zu, %s", c.rows, i / 2, which ? "whole" : "view");
            rig_check(r, BOTH[which], &c, (mirror *[]){&c.in, NULL}, (mirror *[]){&c.out, NULL},
                      (tolerance){0, 4, false}); /* as for any output layer */
        }
        weights_free(r, &c.head);
        end(r, &c);
    }
}
EVERY_BACK_END(drafters_share_an_output_layer)

/* A sequence's drafts are embedded as the tokens that they stand for would be. */
static void check_pending_drafts(rig *r, uint32_t d, const weights *table, uint32_t sequences) {
    enum { DRAFTS = 3, STRIDE = 200 };
    st_device *device = r->devices[d];
    batch work = batch_create(
        r, &MODEL, (sequence_group[]){{2, 5, 1, 0}, {sequences, 9, 1 + DRAFTS, 0}, {0}}, 0);
    steps step = steps_create(r, &MODEL, &work);
    st_error error;
    int32_t *drawn = device->kernels->host_alloc(device, sizeof *drawn * DRAFTS * STRIDE, &error);
    st_batch_sequence *pending = st_copy(work.sequences, work.count, sizeof *pending);
    int32_t *unknown = st_copy(work.tokens, work.rows, sizeof *unknown);
    for (size_t i = 0; i < sequences; i++) {
        size_t row = 2 + i * (1 + DRAFTS);
        pending[2 + i].tokens = unknown + row;
        pending[2 + i].drafts = (st_pending_drafts){drawn + i, STRIDE};
        for (size_t j = 0; j < DRAFTS; j++) {
            drawn[i + j * STRIDE] = work.tokens[row + 1 + j];
            unknown[row + 1 + j] = 1;
        }
    }
    drawn[0] = ST_TOKEN_NOT_FINITE, drawn[STRIDE] = (int32_t)MODEL.vocabulary;
    work.tokens[3] = work.tokens[4] = 0;
    size_t bytes = sizeof(uint16_t) * work.rows * MODEL.hidden;
    void *x = device->kernels->alloc(device, 2 * bytes, &error), *embedded[2];
    for (int i = 0; i < 2; i++) {
        device->kernels->step_load(step.on[d], i ? pending : work.sequences, work.count);
        device->kernels->embed(step.on[d], x, table->on[d], 1, NULL);
        device->kernels->download(device, embedded[i] = st_alloc(bytes, 1), x, bytes);
    }
    rig_expect_same(r, device, "embedded drafts", embedded[1], embedded[0], bytes);
    device->kernels->free(device, x);
    device->kernels->host_free(device, drawn);
    free(embedded[0]), free(embedded[1]), free(pending), free(unknown);
    steps_free(r, &step);
    batch_free(&work);
}

static void pending_drafts(rig *r) {
    geometry model = MODEL;
    model.tied = true;
    weights table = weights_create(r, &model, HEAD);
    for (uint32_t sequences = 1; sequences < 200; sequences *= 11)
        check_pending_drafts(r, r->count - 1, &table, sequences);
    weights_free(r, &table);
}
EVERY_BACK_END(pending_drafts)
