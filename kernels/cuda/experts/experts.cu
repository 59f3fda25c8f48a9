/* Running a layer of experts: routing, two grouped products, and each row's weighted sum. */
#include "kernels/cuda/experts/route.h"
#include "kernels/cuda/gemm/coded_gemm.h"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/projection.h"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/unfused.h"
#include "kernels/cuda/runtime/launch.cuh"

namespace st {
namespace {

constexpr int THREADS = 128;

/* A block takes a pair, and puts its inputs in the order of its expert's columns. `in` has a row
 * for each slot, or with `per_row`, one for that many pairs. */
__global__ void reorder_pair(uint16_t *out, const uint16_t *in, ExpertsWorkspace workspace,
                             ExpertStack stack, uint32_t per_row) {
    wait_for_earlier_kernels();
    Choice choice = workspace.choices[blockIdx.x];
    if (choice.expert == NOT_HELD)
        return;
    size_t width = stack.codes.inputs, slot = workspace.starts[choice.expert] + choice.rank;
    in += (per_row ? blockIdx.x / per_row : slot) * width;
    for (uint32_t i = threadIdx.x; i < width; i += THREADS)
        out[slot * width + i] = in[stack.column_inputs[choice.expert * width + i]];
}

/* A block takes a pair. It joins the products of the gate and the up projection, and scales the
 * pair's weight. `scales` is null, or starts at the first held expert. */
template <st_dtype TYPE>
__global__ __launch_bounds__(THREADS) void gate_pair(ExpertsWorkspace workspace, st_gate kind,
                                                     const float *scales, uint32_t width) {
    start_next_kernel();
    wait_for_earlier_kernels();
    // Other blocks change the weights beside this one, and mix_row reads them before its wait. So
    // no old copy of them may be left in L1.
    Choice *listed = workspace.choices + blockIdx.x;
    Choice choice = {__ldcg(&listed->expert), __ldcg(&listed->rank), __ldcg(&listed->weight)};
    if (choice.expert == NOT_HELD)
        return;
    size_t slot = workspace.starts[choice.expert] + choice.rank;
    auto join = [&](float gate, float up) {
        return kind == ST_GATE_GELU_TANH ? activate(ST_ACTIVATION_GELU_TANH, gate) * up
                                         : gated(kind, gate, up);
    };
    for (uint32_t i = threadIdx.x * 4; i < width; i += THREADS * 4) {
        const uint16_t *products = workspace.products + 2 * slot * width + i;
        float4 gate = load4<TYPE>(products), up = load4<TYPE>(products + width);
        store4<TYPE>(workspace.inner + slot * width + i, {join(gate.x, up.x), join(gate.y, up.y),
                                                          join(gate.z, up.z), join(gate.w, up.w)});
    }
    if (scales && threadIdx.x == 0)
        __stcg(&listed->weight, choice.weight * scales[choice.expert]);
}

struct Mixture {
    uint16_t *x;
    bool add;
    uint32_t width, pairs_per_row;
    const uint16_t *shared;    /* the shared expert's outputs, or null */
    const float *shared_gates; /* the first row's logit, or null */
    uint32_t logit_width;
};

/* A block takes some of a row. The choices are older than the last products, so they are read
 * early. */
template <st_dtype TYPE>
__global__ __launch_bounds__(THREADS) void mix_row(Mixture m, ExpertsWorkspace workspace,
                                                   Router router) {
    constexpr int AT_ONCE = 9, PLACES = ST_ROUND_UP(ST_MAX_EXPERTS_PER_TOKEN + 1, AT_ONCE);
    __shared__ uint32_t slots[PLACES];
    __shared__ float weights[PLACES];
    start_next_kernel();
    size_t row = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (threadIdx.x < PLACES) {
        Choice choice = {NOT_HELD, 0, 0};
        if (threadIdx.x < m.pairs_per_row)
            choice = workspace.choices[row * m.pairs_per_row + threadIdx.x];
        bool held = choice.expert != NOT_HELD;
        slots[threadIdx.x] = held ? workspace.starts[choice.expert] + choice.rank : NOT_HELD;
        weights[threadIdx.x] = choice.weight;
    }
    if (row == 0 && column == WARP * 8)
        *router.host_usage = *router.usage;
    __syncthreads();
    wait_for_earlier_kernels();
    if (column >= m.width)
        return;
    auto load = [&](const uint16_t *rows, size_t index) {
        return *reinterpret_cast<const uint4 *>(rows + index * m.width + column);
    };
    float4 low = {}, high = {};
    auto add = [&](uint4 bits, float weight) {
        low = low + unpack4<TYPE>({bits.x, bits.y}) * weight;
        high = high + unpack4<TYPE>({bits.z, bits.w}) * weight;
    };
    uint4 residual = m.add ? load(m.x, row) : uint4{};
    for (uint32_t first = 0; first < m.pairs_per_row; first += AT_ONCE) {
        uint4 outputs[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            outputs[i] =
                slots[first + i] == NOT_HELD ? uint4{} : load(workspace.outputs, slots[first + i]);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            add(outputs[i], weights[first + i]);
    }
    if (m.shared)
        add(load(m.shared, row), m.shared_gates ? sigmoid(m.shared_gates[row * m.logit_width]) : 1);
    add(residual, 1);
    *reinterpret_cast<uint4 *>(m.x + row * m.width +
                               column) = {pack<TYPE>(low.x, low.y), pack<TYPE>(low.z, low.w),
                                          pack<TYPE>(high.x, high.y), pack<TYPE>(high.z, high.w)};
}

uint32_t choose_tile_rows(const Device *device, const st_experts *experts, uint32_t rows) {
    if (!device->sm90)
        return PORTABLE_TILE_ROWS;
    // Routing is uneven, so the busier experts have half as many rows again as the mean.
    uint32_t busy = ST_MIN(rows * experts->router.per_token * 3 / 2 / experts->router.count, rows);
    if (busy <= LEAST_TILE_ROWS * 3 / 4)
        return LEAST_TILE_ROWS;
    // With more rows, mma.sync cannot keep up with 4-bit codes.
    bool streams = busy <= sm90::STREAM_ROWS && shape_of(experts->gate_up.codes.coding).bits > 4;
    return streams ? sm90::STREAM_ROWS : sm90::coded_tile_rows(busy);
}

RowGroups plan_groups(const st_step *step, const st_experts *experts, uint32_t rows) {
    const Router &router = experts->router;
    uint32_t pairs = rows * (ST_MIN(router.per_token, router.held) + router.shared);
    uint32_t tile_rows = choose_tile_rows(step->device, experts, rows);
    uint32_t most_tiles =
        ST_MIN(pairs, router.stacked() + (rows > tile_rows ? pairs / tile_rows : 0));
    return {step->experts.tiles, most_tiles, tile_rows, step->experts.sources, true};
}

/* `epilogue` has its kind and its output. `in` has `in_rows`: the step's, or one for each pair. */
void multiply(st_step *step, Epilogue epilogue, const uint16_t *in, const ExpertStack &stack,
              uint32_t rows, uint32_t in_rows, uint32_t pairs, const RowGroups &groups,
              bool in_fp8) {
    Device *device = step->device;
    bool gated = epilogue.kind == Epilogue::GATED;
    epilogue.features = stack.features;
    epilogue.width = gated ? stack.features / 2 : stack.features;
    epilogue.inputs = stack.codes.inputs;
    epilogue.bias = device->sm90 ? stack.bias : nullptr;
    if (in_fp8) {
        Fp8Rows quantized = {step->experts.fp8_rows, step->experts.fp8_scales, in_rows, false};
        quantize_rows(device, quantized, in, stack.codes, nullptr, 0, quantized.rows);
        return sm90::fp8_gemm(device, epilogue, quantized, stack.codes, pairs, groups);
    }
    if (device->sm90) {
        RowGroups tight = groups;
        tight.tile_rows = ST_MIN(rows, groups.tile_rows);
        if (!sm90::coded_gemv(device, epilogue, in, {}, stack.codes, pairs, tight))
            (groups.tile_rows <= sm90::STREAM_ROWS ? sm90::coded_stream : sm90::coded_gemm)(
                device, epilogue, in, stack.codes, pairs, groups);
        return;
    }
    uint16_t *products = step->experts.products;
    coded_gemm(device, stack.codes,
               {Product::STORE, gated ? products : epilogue.out, in, pairs, stack.features,
                stack.bias, groups});
    if (gated)
        finish_products(device, epilogue, products, nullptr, pairs);
}

void run_routed(st_step *step, const st_experts *experts, uint32_t rows, RowGroups groups) {
    const ExpertsWorkspace &workspace = step->experts;
    uint32_t pairs = rows * experts->router.pairs_per_row();
    auto reordered = [&](uint16_t *out, const uint16_t *in, const ExpertStack &stack,
                         uint32_t per_row) -> const uint16_t * {
        if (!stack.column_inputs)
            return in;
        launch(step->device, {"reorder_pair", pairs, THREADS}, reorder_pair, out, in, workspace,
               stack, per_row);
        groups.sources = nullptr;
        return out;
    };
    bool in_fp8 = experts->takes_fp8_rows && groups.tile_rows == 128;
    Epilogue first = {}, second = {};
    first.kind = Epilogue::GATED, first.gate = experts->gate, first.out = workspace.inner;
    if (experts->gates_apart)
        first.kind = Epilogue::ACTIVATED, first.out = workspace.products;
    second.kind = Epilogue::ACTIVATED, second.out = workspace.outputs;
    const uint16_t *in = reordered(workspace.outputs, step->normed, experts->gate_up,
                                   experts->router.pairs_per_row());
    multiply(step, first, in, experts->gate_up, rows, rows, pairs, groups, in_fp8);
    if (experts->gates_apart)
        launch(step->device, {"gate_pair", pairs, THREADS}, ST_KERNEL_FOR(step->device, gate_pair),
               workspace, experts->gate,
               experts->scales ? experts->scales + experts->router.first_held : nullptr,
               experts->gate_up.features / 2);
    groups.sources = nullptr;
    groups.just_listed = false;
    in = reordered(workspace.products, workspace.inner, experts->down, 0);
    multiply(step, second, in, experts->down, rows, pairs, pairs, groups, in_fp8);
}

void run(st_step *step, void *x, const st_experts *experts, bool add, uint32_t rows) {
    if (rows == 0)
        return;
    const ExpertsWorkspace &workspace = step->experts;
    const Router &router = experts->router;
    Mixture mixture = {static_cast<uint16_t *>(x), add,     experts->norm->inputs,
                       router.pairs_per_row(),     nullptr, nullptr,
                       experts->logits->features};
    RowGroups groups = plan_groups(step, experts, rows);
    route(step, mixture.x, experts, rows, groups);
    if (experts->shared_down) {
        project_gated(step, workspace.shared_inner, step->normed, experts->shared_gate_up, rows);
        project(step, workspace.shared_outputs, workspace.shared_inner, experts->shared_down,
                ST_ACTIVATION_NONE, rows);
        groups.just_listed = rows > sm90::FEW_ROWS; // cuBLASLt may start the next kernel early.
        mixture.shared = workspace.shared_outputs;
        if (mixture.logit_width > router.count)
            mixture.shared_gates = workspace.logits + router.count;
    }
    run_routed(step, experts, rows, groups);
    launch(step->device, {"mix_row", dim3(rows, ST_CEIL_DIV(mixture.width, THREADS * 8)), THREADS},
           ST_KERNEL_FOR(step->device, mix_row), mixture, workspace, router);
}

st_experts_usage usage(st_device *, const st_experts *experts) {
    const volatile st_experts_usage *counted = experts->router.host_usage;
    return {counted->runs, counted->experts_read};
}

} // namespace

const st_experts_calls EXPERTS = {experts_create, experts_free, run, usage};

} // namespace st
