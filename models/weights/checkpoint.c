/* One walk over the tensors that a slice needs. A dry walk over the whole model checks a
 * checkpoint, a dry walk over a slice measures it, and a real one loads it. */
#include "models/weights/checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "models/weights/mixer.h"
#include "models/weights/mlp.h"
#include "models/weights/norm.h"

struct st_checkpoint {
    st_store store;
    st_binder binder;
    char *folder;
    const char *prefix, *head; /* as these files have them */
    bool tied, head_only;      /* the two tables are one; it is stored under the head's name */
    /* Where each layer's dummies begin, and then those of the final norm. */
    uint64_t first_dummy[ST_MAX_LAYERS + 1];
    const char *quantization;
    st_layer_weights layer;
    st_end_weights ends;
};

static float table_deviation(uint32_t width) {
    return 2 / sqrtf((float)width);
}

/* What dummy layers add to the residual stream sums to about 1, at any depth. In a model with
 * experts it sums to less than the embedding. Otherwise the mean that attention takes would grow
 * until all of a sequence's tokens were alike, and chose the same experts. */
static float dummy_share(const st_model *model) {
    float total = 1;
    if (model->experts.count > 0)
        total = table_deviation(model->ends.width) * model->ends.embedding_scale / 2;
    return total / sqrtf((float)model->layers);
}

static void bind_layer(st_checkpoint *checkpoint, const st_slice *slice, uint32_t index) {
    st_binder *b = &checkpoint->binder;
    const st_tensor_names *names = b->model->family->tensors;
    const st_layer *layer = &b->model->layer[index];
    st_layer_weights *weights = &checkpoint->layer;
    st_binder_release(b);
    b->scope = st_binder_name(b, "%s%s.%u.", checkpoint->prefix, names->layers, index);
    b->dummies = checkpoint->first_dummy[index];
    *weights = (st_layer_weights){.attention_norm = st_bind_norm(b, names->attention_norm)};
    if (layer->mixer == ST_MIXER_RECURRENT)
        weights->recurrent = st_bind_recurrent(b, layer, slice, dummy_share(b->model));
    else
        weights->attention = st_bind_attention(b, layer, slice, dummy_share(b->model));
    weights->mlp_norm = st_bind_norm(b, names->mlp_norm);
    st_bind_mlp(b, layer, slice, dummy_share(b->model), weights);
    if (layer->norms == ST_NORMS_AROUND) {
        weights->attention_output_norm = st_bind_norm(b, names->attention_output_norm);
        weights->mlp_output_norm = st_bind_norm(b, names->mlp_output_norm);
    }
    if (layer->scaled)
        weights->scale = st_bind_vector(b, names->layer_scale, "", 1, 1, 0);
}

/* The embedding's dummy is the model's first, and the head's the second. */
static st_weight bind_table(st_checkpoint *checkpoint, bool head) {
    st_binder *b = &checkpoint->binder;
    const st_model *m = b->model;
    bool named_head = head || checkpoint->head_only;
    b->scope = named_head ? "" : checkpoint->prefix;
    b->dummies = head;
    st_linear_need need = {.module = named_head ? checkpoint->head : m->family->tensors->embedding,
                           .outputs = m->vocabulary,
                           .inputs = m->ends.width,
                           .scheme = named_head ? m->quantization.head_scheme : ST_SCHEME_PLAIN,
                           .gain = 2};
    return st_bind_linear(b, need).weight;
}

static st_linear_weights bind_projection(st_binder *b, const char *module, uint32_t outputs,
                                         uint32_t inputs) {
    return st_bind_linear(
        b, (st_linear_need){.module = module, .outputs = outputs, .inputs = inputs, .gain = 1});
}

/* All that is not a table of tokens. It is small, so each end binds the other's too. */
static void bind_small_ends(st_checkpoint *checkpoint, st_end_weights *ends) {
    st_binder *b = &checkpoint->binder;
    const st_model *m = b->model;
    const st_tensor_names *names = m->family->tensors;
    b->scope = checkpoint->prefix;
    b->dummies = checkpoint->first_dummy[m->layers];
    if (m->ends.final_norm) {
        ends->final_norm = st_bind_norm(b, names->final_norm);
        ends->final_norm.gain =
            st_vector_rescaled(b, ends->final_norm.gain, m->ends.logit_scale, 0);
    }
    st_tensor_need positions = {
        .shape = {2, {m->ends.first_position + m->max_positions, m->hidden}, 0, 0},
        .deviation = table_deviation(m->hidden)};
    if (m->ends.learned_positions)
        ends->positions = st_bind_tensor(b, names->positions, ".weight", positions);
    if (m->ends.width < m->hidden) {
        ends->project_in = bind_projection(b, names->project_in, m->hidden, m->ends.width);
        ends->project_out = bind_projection(b, names->project_out, m->ends.width, m->hidden);
    }
}

static void bind_ends(st_checkpoint *checkpoint, const st_slice *slice) {
    st_binder *b = &checkpoint->binder;
    st_binder_release(b);
    st_end_weights small = {0}, *ends = &checkpoint->ends;
    *ends =
        (st_end_weights){.head_embeds = checkpoint->tied && st_layout_ranks(slice->layout) == 1};
    if (st_slice_embeds(slice)) {
        st_weight table = bind_table(checkpoint, false);
        st_linear_expand(b, &table);
        ends->embedding = table.source;
    }
    if (ends->head_embeds) {
        ends->head = st_weight_plain(ends->embedding);
        ends->embedding = (st_tensor){0};
    } else if (st_slice_is_last_stage(slice)) {
        st_linear_weights whole = {.weight = bind_table(checkpoint, !checkpoint->tied)};
        ends->head = st_linear_outputs(b, whole, slice->vocabulary).weight;
    }
    bind_small_ends(checkpoint, &small);
    if (st_slice_embeds(slice)) {
        ends->positions = small.positions;
        ends->project_in = small.project_in;
    }
    if (st_slice_is_last_stage(slice)) {
        ends->final_norm = small.final_norm;
        ends->project_out = small.project_out;
    }
}

static bool same_values(const st_stored_tensor *a, const st_stored_tensor *b) {
    return a && b && a->supported && strcmp(a->type, b->type) == 0 &&
           memcmp(a->strides, b->strides, sizeof a->strides) == 0 &&
           a->bytes.length == b->bytes.length &&
           (a->bytes.data == b->bytes.data || st_str_equal(a->bytes, b->bytes));
}

static bool has_layers_under(st_binder *b, const char *prefix) {
    const st_tensor_names *names = b->model->family->tensors;
    bool recurrent = b->model->layer[0].mixer == ST_MIXER_RECURRENT;
    return st_has_linear(b, st_binder_name(b, "%s%s.0.%s", prefix, names->layers,
                                           recurrent ? names->recurrent.output : names->output));
}

/* The bare model has no prefix, and one that was saved beside a vision tower has a longer one. */
static void find_prefix(st_checkpoint *checkpoint) {
    st_binder *b = &checkpoint->binder;
    const st_tensor_names *names = b->model->family->tensors;
    checkpoint->prefix = has_layers_under(b, "") ? "" : names->prefix;
    checkpoint->head = names->head;
    for (size_t i = 0; i < ST_COUNT(names->beside_vision); i++) {
        if (names->beside_vision[i].prefix && has_layers_under(b, names->beside_vision[i].prefix)) {
            checkpoint->prefix = names->beside_vision[i].prefix;
            checkpoint->head = names->beside_vision[i].head;
        }
    }
}

/* As in transformers, a tied pair may be stored under either name, and is untied when it is stored
 * under both with different values. */
static void find_tables(st_checkpoint *checkpoint) {
    st_binder *b = &checkpoint->binder;
    find_prefix(checkpoint);
    checkpoint->tied = b->model->tied_embeddings;
    if (!b->store)
        return;
    const char *head = checkpoint->head;
    const char *embedding =
        st_binder_name(b, "%s%s", checkpoint->prefix, b->model->family->tensors->embedding);
    if (!st_has_linear(b, head)) {
        if (!checkpoint->tied)
            st_binder_fail(b,
                           "the weights lack %s.weight; if it is the embedding, set "
                           "\"tie_word_embeddings\": true in config.json",
                           head);
    } else if (checkpoint->tied && !st_has_linear(b, embedding)) {
        checkpoint->head_only = true;
    } else if (checkpoint->tied) {
        checkpoint->tied = same_values(st_binder_find(b, head, ".weight"),
                                       st_binder_find(b, embedding, ".weight"));
        st_binder_skip(b, head, ".weight");
    }
}

static const char *name_quantization(const st_binder *b) {
    const st_weight *weight = &b->last_quantized;
    if (b->mixed)
        return "mixed";
    if (weight->format == ST_WEIGHT_FP4)
        return weight->scale_type == ST_SCALE_E8M0 ? "mxfp4" : "nvfp4";
    return weight->format == ST_WEIGHT_FP8    ? "fp8"
           : weight->format == ST_WEIGHT_INT4 ? "int4"
                                              : NULL;
}

static bool check_all(st_checkpoint *checkpoint) {
    st_binder *b = &checkpoint->binder;
    st_slice whole = st_slice_of(b->model, (st_layout){1, 1}, 0);
    bind_ends(checkpoint, &whole);
    checkpoint->first_dummy[0] = checkpoint->tied ? 1 : 2;
    for (uint32_t i = 0; i < b->model->layers && !b->failed; i++) {
        bind_layer(checkpoint, &whole, i);
        checkpoint->first_dummy[i + 1] = b->dummies;
    }
    checkpoint->quantization = name_quantization(b);
    return !b->failed;
}

/* Old checkpoints hold RoPE's frequencies, GPT-2's causal mask, or GPTQ's biases of zero. */
static bool is_constant(const st_stored_tensor *tensor) {
    const char *name = tensor->name;
    size_t zeros = 0;
    while (strstr(name, ".bias") && zeros < tensor->bytes.length && tensor->bytes.data[zeros] == 0)
        zeros++;
    return strstr(name, "rotary_emb.inv_freq") || strstr(name, ".attn.bias") ||
           strstr(name, ".attn.masked_bias") || zeros == tensor->bytes.length;
}

/* A tower for images or sound, or the head that predicts later tokens. */
static bool is_of_other_part(const char *name) {
    static const char *const PARTS[] = {"vision_tower.", "multi_modal_projector.", "visual.",
                                        "embed_vision.", "audio_tower.",           "embed_audio.",
                                        "mtp."};
    for (size_t i = 0; i < ST_COUNT(PARTS); i++)
        if (strstr(name, PARTS[i]))
            return true;
    return false;
}

/* transformers runs such a checkpoint too, and warns too. */
static void warn_of_unused(const st_stored_tensors *tensors, const char *folder) {
    size_t count = 0;
    const char *example = NULL;
    for (size_t i = 0; i < tensors->count; i++) {
        if (!tensors->items[i].used && !is_constant(&tensors->items[i]) &&
            !is_of_other_part(tensors->items[i].name)) {
            example = tensors->items[i].name;
            count++;
        }
    }
    if (count)
        st_log(ST_LOG_WARNING,
               "%s: config.json has no place for %zu of the tensors, such as %s; check that it "
               "came with these weights",
               folder, count, example);
}

static st_checkpoint *create(const st_model *model, const char *folder, st_error *error) {
    st_checkpoint *checkpoint = st_alloc(1, sizeof *checkpoint);
    checkpoint->folder = st_format("%s", folder);
    checkpoint->binder = (st_binder){.model = model, .dry = true, .scope = "", .error = error};
    return checkpoint;
}

st_checkpoint *st_checkpoint_open(const st_model *model, const char *folder, bool dummy,
                                  st_error *error) {
    st_checkpoint *checkpoint = create(model, folder, error);
    if (dummy || st_store_open(&checkpoint->store, folder, error)) {
        checkpoint->binder.store = dummy ? NULL : &checkpoint->store;
        find_tables(checkpoint);
        if (check_all(checkpoint)) {
            warn_of_unused(&checkpoint->store.tensors, folder);
            return checkpoint;
        }
        st_error_prefix(error, "%s", folder);
    }
    st_checkpoint_close(checkpoint);
    return NULL;
}

void st_checkpoint_close(st_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    st_binder_release(&checkpoint->binder);
    st_store_close(&checkpoint->store);
    free(checkpoint->folder);
    free(checkpoint);
}

static void begin(st_checkpoint *checkpoint, bool dry, st_error *error) {
    checkpoint->binder.dry = dry;
    checkpoint->binder.error = error;
    checkpoint->binder.failed = false;
}

static bool succeeded(const st_checkpoint *checkpoint) {
    if (checkpoint->binder.failed)
        st_error_prefix(checkpoint->binder.error, "%s", checkpoint->folder);
    return !checkpoint->binder.failed;
}

const st_layer_weights *st_checkpoint_layer(st_checkpoint *checkpoint, const st_slice *slice,
                                            uint32_t index, st_error *error) {
    begin(checkpoint, false, error);
    bind_layer(checkpoint, slice, index);
    return succeeded(checkpoint) ? &checkpoint->layer : NULL;
}

const st_end_weights *st_checkpoint_ends(st_checkpoint *checkpoint, const st_slice *slice,
                                         st_error *error) {
    begin(checkpoint, false, error);
    bind_ends(checkpoint, slice);
    return succeeded(checkpoint) ? &checkpoint->ends : NULL;
}

const char *st_checkpoint_quantization(const st_checkpoint *checkpoint) {
    return checkpoint->quantization;
}

/* The first of the layers that is described as the one at `index` is, or else `index`. */
static uint32_t first_alike(const st_layer *layers, uint32_t index) {
    uint32_t first = 0;
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): unlike padding only costs time */
    while (first < index && memcmp(&layers[first], &layers[index], sizeof *layers) != 0)
        first++;
    return first;
}

/* With no files, a layer's size follows from its description. Choosing a layout asks for it so
 * often that binding every expert of every layer would take seconds. */
uint64_t st_checkpoint_bytes(st_checkpoint *checkpoint, const st_slice *slice) {
    st_error ignored; /* loading meets the same mistake, and reports it */
    begin(checkpoint, true, &ignored);
    bind_ends(checkpoint, slice);
    uint64_t bytes = st_end_weights_bytes(&checkpoint->ends);
    const st_layer *layers = checkpoint->binder.model->layer + slice->layers.first;
    uint64_t each[ST_MAX_LAYERS];
    for (uint32_t i = 0; i < slice->layers.count; i++) {
        uint32_t alike = checkpoint->binder.store ? i : first_alike(layers, i);
        if (alike == i)
            bind_layer(checkpoint, slice, slice->layers.first + i);
        each[i] = alike == i ? st_layer_weights_bytes(&checkpoint->layer) : each[alike];
        bytes += each[i];
    }
    checkpoint->binder.error = NULL;
    return bytes;
}

uint64_t st_slice_weight_bytes(const st_slice *slice, const st_model *model) {
    st_checkpoint *dummy = create(model, "", NULL);
    find_tables(dummy);
    uint64_t bytes = st_checkpoint_bytes(dummy, slice);
    st_checkpoint_close(dummy);
    return bytes;
}

uint64_t st_model_weight_bytes(const st_model *model) {
    st_slice whole = st_slice_of(model, (st_layout){1, 1}, 0);
    return st_slice_weight_bytes(&whole, model);
}
