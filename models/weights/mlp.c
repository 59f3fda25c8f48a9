#include "models/weights/mlp.h"

#include <math.h>

#include "models/weights/norm.h"

enum { DUMMIES_PER_EXPERT = 6 };

typedef struct {
    const char *const *modules; /* the gate, up and down */
    const uint8_t *schemes;     /* likewise */
    uint32_t width;
    bool gated, bias;
    float share;
} mlp_need;

static st_mlp_weights bind_three(st_binder *b, mlp_need need) {
    st_mlp_weights mlp = {0};
    st_linear_weights *linears[] = {&mlp.gate, &mlp.up, &mlp.down};
    for (size_t i = need.gated ? 0 : 1; i < ST_COUNT(linears); i++) {
        bool down = linears[i] == &mlp.down;
        *linears[i] =
            st_bind_linear(b, (st_linear_need){.module = need.modules[i],
                                               .outputs = down ? b->model->hidden : need.width,
                                               .inputs = down ? need.width : b->model->hidden,
                                               .scheme = need.schemes[i],
                                               .bias = need.bias,
                                               .transposed = b->model->family->tensors->transposed,
                                               .gain = down ? need.share : 1});
    }
    return mlp;
}

static void join_gate_and_up(st_binder *b, st_mlp_weights *mlp) {
    if (mlp->gate.weight.rows > 0)
        st_linear_join(b, (st_weight *[]){&mlp->gate.weight, &mlp->up.weight}, 2);
}

static st_mlp_weights bind_from_stacks(st_binder *b, const st_expert_names *names, mlp_need need,
                                       uint32_t index) {
    const st_model *model = b->model;
    st_linear_need linear = {.stem = names->gate_up_stack,
                             .outputs = 2 * need.width,
                             .inputs = model->hidden,
                             .stacked = model->experts.count,
                             .index = index,
                             .scheme = need.schemes[0],
                             .bias = need.bias,
                             .transposed = names->interleaved,
                             .gain = 1};
    st_linear_weights both = st_bind_linear(b, linear);
    linear.stem = names->down_stack;
    linear.outputs = model->hidden;
    linear.inputs = need.width;
    linear.scheme = need.schemes[2];
    linear.gain = need.share;
    st_mlp_weights mlp = {.down = st_bind_linear(b, linear)};
    uint32_t run = names->interleaved ? 1 : need.width;
    mlp.gate = st_linear_bands(b, both, (st_bands){0, run, 2 * run});
    mlp.up = st_linear_bands(b, both, (st_bands){run, run, 2 * run});
    return mlp;
}

static bool is_stacked(const st_binder *b, const st_expert_names *names) {
    return b->store && (!names->each || st_binder_find(b, names->gate_up_stack, "") ||
                        st_binder_find(b, names->gate_up_stack, "_packed"));
}

static st_mlp_weights bind_expert(st_binder *b, const st_expert_names *names, mlp_need need,
                                  uint32_t index) {
    if (is_stacked(b, names))
        return bind_from_stacks(b, names, need, index);
    const char *modules[3] = {0};
    for (size_t i = 0; b->store && i < ST_COUNT(modules); i++)
        modules[i] = st_binder_name(b, "%s.%u.%s", names->each, index, names->parts[i]);
    need.modules = modules;
    return bind_three(b, need);
}

/* A back end runs all of a layer's experts with one kernel for each of their two matrices. */
static void give_one_form(st_binder *b, st_mlp_weights *experts, uint32_t count) {
    bool ups_alike = true, downs_alike = true;
    for (st_mlp_weights *expert = experts; expert < experts + count; expert++) {
        join_gate_and_up(b, expert);
        ups_alike &= st_weight_same_form(&expert->up.weight, &experts->up.weight);
        downs_alike &= st_weight_same_form(&expert->down.weight, &experts->down.weight);
    }
    for (st_mlp_weights *expert = experts; expert < experts + count; expert++) {
        if (!ups_alike) {
            st_linear_expand(b, &expert->gate.weight);
            st_linear_expand(b, &expert->up.weight);
        }
        if (!downs_alike)
            st_linear_expand(b, &expert->down.weight);
    }
}

static st_linear_weights bind_router(st_binder *b, const char *module, uint32_t outputs,
                                     bool bias) {
    st_linear_weights router = st_bind_linear(b, (st_linear_need){.module = module,
                                                                  .outputs = outputs,
                                                                  .inputs = b->model->hidden,
                                                                  .bias = bias,
                                                                  .gain = 1});
    st_linear_expand(b, &router.weight);
    router.bias.dummy.spread /= 10; /* or a dummy would have favourites */
    return router;
}

static bool has_names(st_binder *b, const st_expert_names *names) {
    return names->router && st_has_linear(b, names->router) &&
           (is_stacked(b, names) ||
            st_has_linear(b, st_binder_name(b, "%s.0.%s", names->each, names->parts[0])));
}

static const st_expert_names *choose_names(st_binder *b) {
    const st_expert_names *names = b->model->family->tensors->experts;
    return has_names(b, &names[1]) ? &names[1] : &names[0];
}

static void bind_mixture(st_binder *b, const st_layer *layer, const st_slice *slice, mlp_need need,
                         st_layer_weights *weights) {
    const st_expert_names *names = choose_names(b);
    st_experts_shape shape = b->model->experts;
    st_mixture_weights *mixture = &weights->mixture;
    mixture->router = bind_router(b, names->router, shape.count, need.bias);

    uint64_t first_dummy = b->dummies; /* an expert's are the same on whichever rank holds it */
    st_mlp_weights *held = st_binder_keep(b, st_alloc(slice->experts.count, sizeof *held));
    need.width = shape.width;
    need.schemes = &layer->schemes[ST_LINEAR_EXPERT_GATE];
    for (uint32_t i = 0, index = slice->experts.first; i < slice->experts.count; i++, index++) {
        b->dummies = first_dummy + (uint64_t)index * DUMMIES_PER_EXPERT;
        held[i] = bind_expert(b, names, need, index);
    }
    b->dummies = first_dummy + (uint64_t)shape.count * DUMMIES_PER_EXPERT;
    give_one_form(b, held, slice->experts.count);
    mixture->held = held;
    mixture->held_count = slice->experts.count;

    if (shape.shared_width == 0 || !st_slice_has_shared_expert(slice))
        return;
    need.modules = names->shared;
    need.width = shape.shared_width;
    need.schemes = &layer->schemes[ST_LINEAR_GATE];
    weights->mlp = bind_three(b, need);
    join_gate_and_up(b, &weights->mlp);
    if (names->shared_gate)
        mixture->shared_gate = bind_router(b, names->shared_gate, 1, false);
}

/* What experts need when an MLP stands beside them. */
static void bind_own_norms(st_binder *b, st_mixture_weights *mixture) {
    const st_expert_names *names = choose_names(b);
    uint32_t hidden = b->model->hidden;
    float root = sqrtf((float)hidden);
    mixture->router_norm = st_vector_rescaled(
        b, st_bind_vector(b, names->router_norm, "", hidden, root, 0.05F * root), 1 / root, 0);
    mixture->scales = st_bind_vector(b, names->scales, "", b->model->experts.count, 1, 0.05F);
    mixture->norm = st_bind_norm(b, names->norm);
    mixture->output_norm = st_bind_norm(b, names->output_norm);
    mixture->mlp_output_norm = st_bind_norm(b, names->mlp_output_norm);
}

void st_bind_mlp(st_binder *b, const st_layer *layer, const st_slice *slice, float share,
                 st_layer_weights *weights) {
    mlp_need need = {.modules = b->model->family->tensors->mlp,
                     .schemes = &layer->schemes[ST_LINEAR_GATE],
                     .width = b->model->intermediate,
                     .gated = layer->mlp.kind != ST_MLP_PLAIN,
                     .bias = layer->mlp.bias,
                     .share = share};
    if (st_layer_has_experts(layer))
        bind_mixture(b, layer, slice, need, weights);
    if (layer->mlp.beside_experts)
        bind_own_norms(b, &weights->mixture);
    if (layer->mlp.kind == ST_MLP_EXPERTS)
        return;
    st_mlp_weights whole = bind_three(b, need);
    weights->mlp = (st_mlp_weights){st_linear_outputs(b, whole.gate, slice->intermediate),
                                    st_linear_outputs(b, whole.up, slice->intermediate),
                                    st_linear_inputs(b, whole.down, slice->intermediate, slice)};
    join_gate_and_up(b, &weights->mlp);
}
