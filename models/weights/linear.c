#include "models/weights/linear.h"

#include <math.h>
#include <string.h>

#include "models/weights/quantized.h"

static void note_quantized(st_binder *b, const st_weight *weight) {
    const st_weight *last = &b->last_quantized;
    if (weight->format == ST_WEIGHT_PLAIN)
        return;
    b->mixed |= last->rows > 0 &&
                (last->format != weight->format ||
                 (weight->format == ST_WEIGHT_FP4 && last->scale_type != weight->scale_type));
    b->last_quantized = *weight;
}

/* A weight that the back end quantises from `values`. */
static st_weight in_scheme(st_tensor values, st_weight_scheme scheme) {
    st_weight weight = st_scheme_weight(scheme, values.rows, values.columns);
    weight.source = values;
    if (scheme.format == ST_WEIGHT_FP4 && scheme.scale_type == ST_SCALE_E4M3) /* always a dummy */
        weight.global_scale = values.dummy.spread / (ST_E2M1_MAX * ST_E4M3_MAX);
    return weight;
}

static st_weight bind_weight(st_binder *b, const st_linear_need *need) {
    const st_quantization *quantization = &b->model->quantization;
    st_tensor_need values = {
        .shape = {2, {need->outputs, need->inputs}, need->stacked, need->index},
        .deviation = need->gain / sqrtf((float)need->inputs),
        .transposed = need->transposed};
    st_weight weight;
    if (!b->failed && st_bind_quantized(b, need, &weight)) {
        if (!st_binder_reads(b))
            weight =
                in_scheme(st_binder_dummy(b, values),
                          (st_weight_scheme){weight.format, weight.group_rows, weight.group_columns,
                                             .scale_type = weight.scale_type});
        return weight;
    }
    bool quantizes = !b->store || quantization->on_load;
    return in_scheme(st_bind_tensor(b, need->stem, "", values),
                     quantization->schemes[quantizes ? need->scheme : ST_SCHEME_PLAIN]);
}

bool st_has_linear(const st_binder *b, const char *module) {
    return st_binder_find(b, module, ".weight") || st_binder_find(b, module, ".weight_packed") ||
           st_binder_find(b, module, ".qweight");
}

st_linear_weights st_bind_linear(st_binder *b, st_linear_need need) {
    if (!need.stem && b->store)
        need.stem = st_binder_name(b, "%s.weight", need.module);
    st_linear_weights linear = {.weight = bind_weight(b, &need)};
    note_quantized(b, &linear.weight);
    st_tensor_need bias = {
        {1, {need.outputs}, need.stacked, need.index}, 0, 0.1F * need.gain, false};
    if (need.bias)
        linear.bias = need.module ? st_bind_tensor(b, need.module, ".bias", bias)
                                  : st_bind_tensor(b, need.stem, "_bias", bias);
    return linear;
}

static void refuse_cut(st_binder *b) {
    st_binder_fail(
        b,
        "the weights under \"%s\" would be cut inside a group that config.json does not "
        "declare for them; use a tensor_parallel of 1, and pipeline_parallel for more GPUs",
        b->scope);
}

st_linear_weights st_linear_outputs(st_binder *b, st_linear_weights whole, st_range outputs) {
    if (!st_weight_cuts_at_row(&whole.weight, outputs.first)) {
        refuse_cut(b);
        outputs.first = 0;
    }
    return (st_linear_weights){st_weight_rows(whole.weight, outputs.first, outputs.count),
                               st_tensor_columns(whole.bias, outputs.first, outputs.count, NULL)};
}

/* `from` has `rows` rows. One band needs no copy. */
static const void *gather_bands(st_binder *b, const void *from, size_t rows, size_t row_bytes,
                                st_bands bands) {
    const char *first = (const char *)from + bands.first * row_bytes;
    return rows == bands.period
               ? first
               : st_binder_gather(b, first, 1, rows / bands.period, bands.count * row_bytes,
                                  bands.period * row_bytes, 1);
}

static void gather_codes(st_binder *b, st_weight *part, const st_weight *whole, st_bands bands) {
    uint32_t each = whole->group_rows, groups = st_weight_scale_columns(whole);
    part->codes = gather_bands(b, whole->codes, whole->rows, st_weight_row_bytes(whole), bands);
    if (each >= whole->rows)
        return;
    bands = (st_bands){bands.first / each, bands.count / each, bands.period / each};
    part->scales = gather_bands(b, whole->scales, whole->rows / each,
                                groups * st_scale_bytes(whole->scale_type), bands);
    if (whole->zeros)
        part->zeros = gather_bands(b, whole->zeros, whole->rows / each, groups, bands);
}

st_linear_weights st_linear_bands(st_binder *b, st_linear_weights whole, st_bands bands) {
    st_weight *weight = &whole.weight;
    uint32_t each = weight->group_rows, repeats = weight->rows / bands.period;
    if (weight->format != ST_WEIGHT_PLAIN && each < weight->rows &&
        (bands.first % each || bands.count % each || bands.period % each))
        st_linear_expand(b, weight);
    /* Any rows of a dummy are as random as the right ones. */
    st_linear_weights part =
        st_linear_outputs(b, whole, (st_range){bands.first * repeats, bands.count * repeats});
    if (weight->codes)
        gather_codes(b, &part.weight, weight, bands);
    else if (weight->source.data)
        part.weight.source.data =
            gather_bands(b, weight->source.data, weight->rows,
                         weight->columns * st_dtype_bytes(weight->source.dtype), bands);
    if (whole.bias.data)
        part.bias.data =
            gather_bands(b, whole.bias.data, weight->rows, st_dtype_bytes(whole.bias.dtype), bands);
    return part;
}

st_linear_weights st_linear_inputs(st_binder *b, st_linear_weights whole, st_range inputs,
                                   const st_slice *slice) {
    if (!st_weight_cuts_at_column(&whole.weight, inputs.first) ||
        !st_weight_cuts_at_column(&whole.weight, inputs.first + inputs.count)) {
        refuse_cut(b);
        return whole;
    }
    void *copy = NULL;
    st_linear_weights part = {st_weight_columns(whole.weight, inputs.first, inputs.count, &copy),
                              slice->member == 0 ? whole.bias : (st_tensor){0}};
    st_binder_keep(b, copy);
    return part;
}

void st_linear_expand(st_binder *b, st_weight *weight) {
    void *copy = NULL;
    *weight = st_weight_expand(*weight, &copy);
    st_binder_keep(b, copy);
}

static bool same_order(const st_weight *a, const st_weight *b) {
    if (!a->column_inputs || !b->column_inputs)
        return a->column_inputs == b->column_inputs;
    return memcmp(a->column_inputs, b->column_inputs, a->columns * sizeof(uint32_t)) == 0;
}

void st_linear_join(st_binder *b, st_weight *const *parts, size_t count) {
    bool alike = true;
    for (size_t i = 1; i < count; i++)
        alike = alike && st_weight_same_form(parts[0], parts[i]) && same_order(parts[0], parts[i]);
    for (size_t i = 0; i < count; i++) {
        if (alike)
            parts[i]->column_inputs = parts[0]->column_inputs;
        else
            st_linear_expand(b, parts[i]);
    }
}
