#include "kernels/cuda/runtime/step.h"

#include <algorithm>
#include <tuple>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/drafting.h"
#include "kernels/cuda/gemm/quantize_rows.h"
#include "kernels/cuda/recurrent/recurrent.h"
#include "kernels/cuda/runtime/launch.cuh"

extern "C" {
#include "kernels/tiling/prefixes.h"
}

namespace st {

/* A block fills one position's row. The frequencies arrive in the row after the last. */
static __global__ void fill_rotations(float *rotations, float magnitude) {
    wait_for_earlier_kernels();
    size_t width = 2 * blockDim.x;
    float angle = static_cast<float>(blockIdx.x) * rotations[gridDim.x * width + threadIdx.x];
    float *row = rotations + blockIdx.x * width;
    row[threadIdx.x] = cosf(angle) * magnitude;
    row[blockDim.x + threadIdx.x] = sinf(angle) * magnitude;
}

static bool make_rotations(st_step *step, float **table, const st_rope_spec &rope,
                           st_error *error) {
    Device *device = step->device;
    size_t floats = size_t{step->spec.max_context} * rope.dims;
    if (!allocate(device, table, floats + rope.dims, error))
        return false;
    device->kernels->upload(device, *table + floats, rope.frequencies,
                            rope.dims / 2 * sizeof(float));
    launch(device, {"fill_rotations", step->spec.max_context, rope.dims / 2}, fill_rotations,
           *table, rope.magnitude);
    return true;
}

static bool create_workspaces(st_step *step, st_error *error) {
    step->needs = step->device->needs;
    return gemm_workspace_create(step->device, &step->gemm, step->spec, error) &&
           experts_workspace_create(step->device, &step->experts, step->spec, error);
}

static void free_workspaces(st_step *step) {
    gemm_workspace_free(step->device, &step->gemm);
    experts_workspace_free(step->device, &step->experts);
    step->gemm = {};
    step->experts = {};
}

static bool set_up(st_step *step, st_error *error) {
    Device *device = step->device;
    const st_step_spec &spec = step->spec;
    size_t batch_bytes =
        st_gpu_batch_capacity(&spec, step->decode_grid) + st_gpu_states_capacity(&spec);
    size_t rows = spec.max_rows;
    size_t products =
        ST_MAX(ST_ROUND_UP(rows, FP8_ROW_MULTIPLE), 2 * UNROUNDED_ROWS) * widest_product(spec);
    products = ST_MAX(products, recurrent_scratch_bytes(spec) / sizeof *step->products);
    size_t counters = step->decode_grid.runs + 1;
    size_t part_heads = size_t{st_prefix_most_parts(&spec)} * spec.heads;
    if (!allocate(device, &step->batch_memory, batch_bytes, error) ||
        !allocate(device, &step->normed, ST_MAX(rows, spec.max_outputs) * spec.hidden, error) ||
        !allocate(device, &step->norm_factors, rows, error) ||
        !allocate(device, &step->products, products, error) ||
        !allocate(device, &step->partials, decode_partial_floats(spec, step->decode_grid), error) ||
        !allocate(device, &step->part_values, part_heads * spec.head_dim, error) ||
        !allocate(device, &step->part_scores, part_heads, error) ||
        !allocate_zeros(device, &step->counters, counters, error) ||
        !create_workspaces(step, error))
        return false;
    step->product_bytes = products * sizeof *step->products;
    for (auto &staging : step->staging) {
        if (!(staging.memory = static_cast<char *>(host_alloc(device, batch_bytes, error))))
            return false;
        check(device, cudaEventCreateWithFlags(&staging.copied, cudaEventDisableTiming),
              "creating an event");
    }
    for (int i = 0; i < ST_MAX_ROPES; i++)
        if (spec.ropes[i].dims > 0 &&
            !make_rotations(step, &step->rotations[i], spec.ropes[i], error))
            return false;
    return device->kernels->finish(device, error);
}

st_step *step_create(st_device *device, const st_step_spec *spec, st_error *error) {
    if (!attention_supports(cuda_device(device), *spec, error) ||
        !recurrent_supports(cuda_device(device), *spec, error))
        return nullptr;
    ST_ASSERT(spec->lanes <= ST_MAX_LANES);
    auto *step = new st_step();
    step->device = cuda_device(device);
    step->device->steps.push_back(step);
    step->spec = *spec;
    step->decode_grid =
        st_decode_grid_for(spec, step->device->multiprocessors, step->device->persistent_blocks);
    if (set_up(step, error))
        return step;
    step_free(step);
    return nullptr;
}

static void forget_graphs(st_step *step) {
    for (const auto &[rows, graphs] : step->graphs)
        for (cudaGraphExec_t graph : graphs)
            if (graph)
                cudaGraphExecDestroy(graph);
    step->graphs.clear();
    step->graph = nullptr;
}

bool meet_scratch_needs(Device *device, st_error *error) {
    for (st_step *step : device->steps) {
        if (step->needs == device->needs)
            continue;
        forget_graphs(step);
        free_workspaces(step);
        if (!create_workspaces(step, error))
            return false;
    }
    return device->kernels->finish(device, error);
}

void step_free(st_step *step) {
    if (!step)
        return;
    Device *device = step->device;
    check(device, cudaStreamSynchronize(device->stream), "a queued operation");
    forget_graphs(step);
    for (auto &staging : step->staging) {
        device->kernels->host_free(device, staging.memory);
        if (staging.copied)
            cudaEventDestroy(staging.copied);
    }
    for (void *memory : std::initializer_list<void *>{
             step->batch_memory, step->normed, step->norm_factors, step->products, step->partials,
             step->part_values, step->part_scores, step->counters})
        device->kernels->free(device, memory);
    for (float *table : step->rotations)
        device->kernels->free(device, table);
    free_workspaces(step);
    device->steps.erase(std::find(device->steps.begin(), device->steps.end(), step));
    delete step;
}

/* The recurrent layers' sequences come before the rest of a batch. */
static size_t state_bytes(const st_step *step, st_step_shape shape) {
    return st_gpu_states_count(&step->spec, shape.rows) * sizeof(st_state_sequence);
}

static void place_on_device(st_step *step) {
    st_gpu_batch_place(step->lanes.data(),
                       step->batch_memory + state_bytes(step, step->batch.shape), &step->spec,
                       step->decode_grid);
}

st_step_shape step_load(st_step *step, const st_batch_sequence *sequences, uint32_t count) {
    Device *device = step->device;
    st_step_shape shape = {0, 0};
    for (uint32_t i = 0; i < count; i++) {
        shape.rows += sequences[i].rows;
        shape.outputs += sequences[i].outputs;
    }
    ST_ASSERT(count <= step->spec.max_sequences && shape.rows <= step->spec.max_rows &&
              shape.outputs <= step->spec.max_outputs);
    auto recorded = step->graphs.lower_bound(shape.rows);
    bool replays = st_gpu_batch_decoding(sequences, count) == count &&
                   st_gpu_states_all_step(&step->spec, sequences, count) &&
                   shape.outputs == shape.rows && recorded != step->graphs.end();
    if (replays)
        shape = {recorded->first, recorded->first};

    auto &staging = step->staging[step->loads++ % ST_COUNT(step->staging)];
    check(device, cudaEventSynchronize(staging.copied), "a queued operation");
    size_t bytes = state_bytes(step, shape);
    bytes += st_gpu_batch_write(step->lanes.data(), staging.memory + bytes, &step->spec,
                                step->decode_grid, shape, sequences, count);
    step->states =
        st_gpu_states_write(staging.memory, &bytes, &step->spec, shape.rows, sequences, count);
    check(device,
          cudaMemcpyAsync(step->batch_memory, staging.memory, bytes, cudaMemcpyHostToDevice,
                          device->stream),
          "copying a batch");
    check(device, cudaEventRecord(staging.copied, device->stream), "recording an event");
    place_on_device(step);
    place_drafts(step, sequences, count);
    step->graph = replays ? recorded->second[step->batch.shares] : nullptr;
    return shape;
}

static void record(st_step *step, uint32_t rows, bool shares, st_forward_fn *forward,
                   void *context) {
    Device *device = step->device;
    Batch blank = {};
    blank.shape = {rows, rows};
    blank.decodes = true;
    step->lanes.fill(blank);
    place_on_device(step);
    step->batch.shares = shares;
    step->states = {st_gpu_states_count(&step->spec, rows), 0, 0, 0};
    if (!check(device, cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeRelaxed),
               "starting a graph"))
        return;
    forward(context, step->batch.shape);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    if (!check(device, cudaStreamEndCapture(device->stream, &graph), "ending a graph"))
        return;
    if (check(device, cudaGraphInstantiate(&runnable, graph, 0), "instantiating a graph")) {
        step->graphs[rows][shares] = runnable;
        check(device, cudaGraphUpload(runnable, device->stream), "uploading a graph");
    }
    cudaGraphDestroy(graph);
}

void step_record(st_step *step, st_forward_fn *forward, void *context) {
    const st_step_spec &spec = step->spec;
    uint32_t most = std::min({spec.max_rows, spec.max_sequences, spec.max_outputs});
    auto loaded = std::make_pair(step->lanes, step->states);
    forget_graphs(step);
    // Padding rows cost no attention, and almost nothing in a product that waits on its weights.
    // But the kernels for codes are faster with under 8 rows.
    uint32_t least = step->device->has_codes ? 1 : 8;
    for (uint32_t rows = 0; rows < most && !step->device->failed;) {
        rows = ST_MIN(rows + (rows < 16 ? ST_MAX(rows, least) : rows < 256 ? 16 : 32), most);
        for (bool shares : {false, true})
            record(step, rows, shares, forward, context);
    }
    std::tie(step->lanes, step->states) = loaded;
}

void step_run(st_step *step, st_forward_fn *forward, void *context) {
    if (!step->graph)
        forward(context, step->batch.shape);
    else if (!step->device->failed)
        check(step->device, cudaGraphLaunch(step->graph, step->device->stream), "a decode graph");
}

} // namespace st
