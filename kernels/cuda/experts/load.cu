#include <new>
#include <vector>

#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/gemm/quantize_rows.h"
#include "kernels/cuda/runtime/step.h"

namespace st {
namespace {

/* `each` consecutive parts belong to one expert. */
bool load_stack(Device *device, ExpertStack *stack, const std::vector<st_weight> &parts,
                const std::vector<st_tensor> &biases, size_t each, st_error *error) {
    uint32_t inputs = parts[0].columns;
    stack->features = each * parts[0].rows;
    if (!check_width(inputs, error) ||
        !codes_create(device, &stack->codes, parts.data(), parts.size(), error))
        return false;
    if (biases[0].rows &&
        !(stack->bias = upload_vectors(device, biases.data(), biases.size(), error)))
        return false;
    bool reordered = false;
    for (const st_weight &part : parts)
        reordered |= part.column_inputs != nullptr;
    if (!reordered)
        return true;
    std::vector<uint32_t> orders;
    for (size_t i = 0; i < parts.size(); i += each)
        for (uint32_t column = 0; column < inputs; column++)
            orders.push_back(parts[i].column_inputs ? parts[i].column_inputs[column] : column);
    device->needs.reordered_experts = true;
    if (!allocate(device, &stack->column_inputs, orders.size(), error))
        return false;
    device->kernels->upload(device, stack->column_inputs, orders.data(),
                            orders.size() * sizeof orders[0]);
    return true;
}

/* A shared expert that is like the others needs no kernels of its own. */
bool stacks_shared(const st_experts_spec &spec) {
    auto alike = [](const st_weight &a, const st_weight &b) {
        return a.rows == b.rows && a.columns == b.columns && st_weight_same_form(&a, &b);
    };
    const st_expert_weights &routed = spec.experts[0];
    return alike(spec.shared.gate, routed.gate) && alike(spec.shared.down, routed.down) &&
           spec.shared.gate_bias.rows == routed.gate_bias.rows;
}

bool load_routed(Device *device, st_experts *experts, const st_experts_spec &spec,
                 st_error *error) {
    std::vector<st_weight> firsts, seconds;
    std::vector<st_tensor> first_biases, second_biases;
    for (uint32_t i = 0; i < experts->router.stacked(); i++) {
        const st_expert_weights *e = i < spec.expert_count ? &spec.experts[i] : &spec.shared;
        firsts.insert(firsts.end(), {e->gate, e->up});
        first_biases.insert(first_biases.end(), {e->gate_bias, e->up_bias});
        seconds.push_back(e->down);
        second_biases.push_back(e->down_bias);
    }
    if (!load_stack(device, &experts->gate_up, firsts, first_biases, 2, error) ||
        !load_stack(device, &experts->down, seconds, second_biases, 1, error))
        return false;
    experts->takes_fp8_rows = true;
    for (const ExpertStack *stack : {&experts->gate_up, &experts->down})
        experts->takes_fp8_rows &= takes_fp8_rows(device, stack->codes) && !stack->column_inputs;
    device->needs.fp8_experts |= experts->takes_fp8_rows;
    return true;
}

bool load_router(Device *device, st_experts *experts, const st_experts_spec &spec,
                 st_error *error) {
    experts->router = {spec.router.rows,
                       spec.per_token,
                       spec.first_expert,
                       spec.expert_count,
                       stacks_shared(spec),
                       spec.router_kind,
                       nullptr,
                       1,
                       nullptr,
                       nullptr};
    st_matrix_spec norm = {};
    norm.norm = spec.norm;
    norm.norm_epsilon = spec.norm_epsilon;
    st_matrix_spec logits = norm;
    if (spec.router_norm.rows)
        logits.norm = spec.router_norm;
    logits.part_count = spec.shared_gate.rows ? 2 : 1;
    logits.parts[0] = st_weight_plain(spec.router);
    logits.parts[1] = st_weight_plain(spec.shared_gate);
    if (spec.expert_scales.rows &&
        !(experts->scales = upload_vectors(device, &spec.expert_scales, 1, error)))
        return false;
    if (!(experts->norm = matrix_create(device, &norm, error)) ||
        !(experts->logits = matrix_create(device, &logits, error)))
        return false;
    void *host_usage = host_alloc(device, sizeof(st_experts_usage), error);
    if (!host_usage)
        return false;
    experts->router.host_usage = new (host_usage) st_experts_usage();
    experts->logits->normed = false;
    std::swap(experts->router.unscale, experts->logits->unscale);
    return allocate_zeros(device, &experts->router.usage, 1, error) &&
           (!spec.router_bias.rows ||
            (experts->router.bias = upload_vectors(device, &spec.router_bias, 1, error)));
}

bool load_shared(Device *device, st_experts *experts, const st_expert_weights &shared,
                 st_error *error) {
    st_matrix_spec first = {}, second = {};
    first.part_count = 2;
    first.parts[0] = shared.gate, first.biases[0] = shared.gate_bias;
    first.parts[1] = shared.up, first.biases[1] = shared.up_bias;
    second.part_count = 1;
    second.parts[0] = shared.down, second.biases[0] = shared.down_bias;
    if (!(experts->shared_gate_up = matrix_create(device, &first, error)))
        return false;
    experts->shared_gate_up->gate = experts->gate;
    device->needs.shared_expert_apart = true;
    return (experts->shared_down = matrix_create(device, &second, error));
}

} // namespace

st_experts *experts_create(st_device *base, const st_experts_spec *spec, st_error *error) {
    Device *device = cuda_device(base);
    auto *experts = new st_experts();
    experts->gate = spec->gate;
    experts->gates_apart = spec->gate == ST_GATE_GELU_TANH || spec->expert_scales.rows;
    ST_ASSERT(!experts->gates_apart || !spec->shared.gate.rows);
    device->needs.experts_gate_apart |= experts->gates_apart;
    if (load_router(device, experts, *spec, error) && load_routed(device, experts, *spec, error) &&
        (!spec->shared.gate.rows || experts->router.shared ||
         load_shared(device, experts, spec->shared, error)) &&
        meet_scratch_needs(device, error))
        return experts;
    experts_free(device, experts);
    return nullptr;
}

void experts_free(st_device *device, st_experts *experts) {
    if (!experts)
        return;
    for (st_matrix *matrix :
         {experts->norm, experts->logits, experts->shared_gate_up, experts->shared_down})
        matrix_free(device, matrix);
    for (ExpertStack *stack : {&experts->gate_up, &experts->down}) {
        codes_free(cuda_device(device), &stack->codes);
        device->kernels->free(device, stack->bias);
        device->kernels->free(device, stack->column_inputs);
    }
    device->kernels->free(device, experts->scales);
    device->kernels->free(device, experts->router.bias);
    device->kernels->free(device, experts->router.usage);
    device->kernels->host_free(device, experts->router.host_usage);
    delete experts;
}

} // namespace st
