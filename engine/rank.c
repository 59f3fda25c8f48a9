#include "engine/rank.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/pool_size.h"
#include "kernels/cpu/host.h"

typedef struct {
    uint32_t rows, sequences, tile_rows;
} batch_bounds;

static const batch_bounds CPU_BOUNDS = {256, 64, 8}, CUDA_BOUNDS = {8192, 1024, 128};

typedef struct {
    uint32_t on_device, in_pool_on_device; /* this worker included */
    uint32_t peers;                        /* that it may exchange blocks with */
} neighbours;

static neighbours count_neighbours(const st_config *config, const st_worker_config *self) {
    neighbours count = {.on_device = 1, .in_pool_on_device = 1};
    for (uint32_t i = 0; i < config->worker_count; i++) {
        const st_worker_config *other = &config->workers[i];
        bool same_device = other != self && other->devices && other->devices[0] == self->devices[0];
        bool same_pool = (other->role == ST_ROLE_PREFILL) == (self->role == ST_ROLE_PREFILL);
        count.on_device += same_device;
        count.in_pool_on_device += same_device && same_pool;
        count.peers += !same_pool;
    }
    return count;
}

static st_device *open_device(const st_config *config, const st_model *model, int32_t ordinal,
                              neighbours others, st_error *error) {
    st_dtype dtype = model->dtype;
    if (config->dtype != ST_PRECISION_AUTO)
        dtype = config->dtype == ST_PRECISION_BF16 ? ST_DTYPE_BF16 : ST_DTYPE_FP16;
    if (ordinal != ST_DEVICE_CPU)
        return st_cuda_open((st_cuda_options){.dtype = dtype,
                                              .ordinal = ordinal,
                                              .portable = config->cuda.portable},
                            error);
    /* Each pool may use every core, since a lone request keeps only one of the two busy. */
    uint32_t threads = config->cpu.threads ? config->cpu.threads
                                           : st_cpu_host_processors() / others.in_pool_on_device;
    return st_cpu_open((st_cpu_options){.dtype = dtype, .threads = ST_MAX(threads, 1)}, error);
}

static st_step_spec step_spec(const st_config *config, const st_model *model,
                              batch_bounds defaults) {
    uint32_t rows = config->batch.rows;
    if (rows == 0)
        rows = ST_MAX(defaults.rows, config->batch.sequences);
    uint32_t sequences = config->batch.sequences ? config->batch.sequences : defaults.sequences;
    sequences = ST_MIN(sequences, rows);
    return (st_step_spec){
        .max_rows = rows,
        .max_sequences = sequences,
        .max_outputs = sequences,
        .max_context = config->max_context ? config->max_context : model->max_positions,
        .hidden = model->hidden,
        .intermediate = model->intermediate,
        .vocabulary = model->vocabulary,
        .heads = model->heads,
        .kv_heads = model->kv_heads,
        .head_dim = model->head_dim,
        .block_tokens = config->cache.block_tokens,
        .rope_frequencies = model->rope_frequencies,
        .rope_magnitude = model->rope_magnitude,
        .window = model->window,
    };
}

static bool create_workspace(st_rank *rank, uint32_t peers, st_error *error) {
    st_device *device = rank->device;
    const st_kernels *kernels = device->kernels;
    rank->step = kernels->step_create(device, &rank->spec, error);
    if (!rank->step)
        return false;
    rank->sampler =
        kernels->sampler_create(device, rank->spec.max_sequences, rank->spec.vocabulary, error);
    if (!rank->sampler)
        return false;
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++) {
        rank->results[i] =
            kernels->host_alloc(device, rank->spec.max_outputs * sizeof(st_sample_result), error);
        if (!rank->results[i])
            return false;
    }
    while (rank->link_count < ST_MIN(peers, ST_MAX_WARM_LINKS)) {
        st_link *link = kernels->link->create(device, error);
        if (!link)
            return false;
        rank->links[rank->link_count++] = link;
    }
    return true;
}

static bool load_weights(st_rank *rank, const st_config *config, const char *folder,
                         st_error *error) {
    st_checkpoint *checkpoint =
        st_checkpoint_open(&rank->model, folder, config->dummy_weights, error);
    if (!checkpoint)
        return false;
    bool loaded = st_forward_load(&rank->forward, rank->device, &rank->spec, &rank->model,
                                  st_checkpoint_weights(checkpoint), error);
    st_checkpoint_close(checkpoint);
    return loaded;
}

static bool create_pool(st_rank *rank, const st_memory_budget *budget, uint32_t peers,
                        st_error *error) {
    const st_kernels *kernels = rank->device->kernels;
    const st_model *model = &rank->model;
    uint32_t block_tokens = rank->spec.block_tokens;
    st_pool_needs needs = {
        .free_bytes = kernels->memory_info(rank->device).free_bytes,
        .activation_bytes = rank->forward.activation_bytes,
        .reserved_bytes = peers * kernels->link->open_bytes,
        .block_bytes = st_model_kv_bytes_per_token(model) * block_tokens,
        .context_tokens = rank->spec.max_context,
        .sequences = rank->spec.max_sequences,
    };
    uint32_t blocks = st_budget_pool_blocks(budget, needs, error);
    if (blocks == 0)
        return false;
    rank->cache =
        st_kv_cache_layout(blocks, block_tokens, model->layers, model->kv_heads, model->head_dim);
    rank->cache.data =
        kernels->alloc(rank->device, blocks * st_kv_block_bytes(&rank->cache), error);
    if (!rank->cache.data)
        st_error_prefix(error, "the KV pool (lower cache.memory_fraction or cache.blocks)");
    return rank->cache.data != NULL;
}

static bool load(st_rank *rank, const st_config *config, st_worker_key worker, const char *folder,
                 st_error *error) {
    const st_worker_config *self = &config->workers[worker.index];
    if (!st_model_read(&rank->model, folder, error))
        return false;
    neighbours others = count_neighbours(config, self);
    rank->device = open_device(config, &rank->model, self->devices[0], others, error);
    if (!rank->device)
        return false;
    const st_kernels *kernels = rank->device->kernels;
    st_memory_budget budget = {.config = config,
                               .on_cpu = self->devices[0] == ST_DEVICE_CPU,
                               .restarted = worker.incarnation > 1,
                               .ranks_on_device = others.on_device,
                               .at_open = kernels->memory_info(rank->device),
                               .weight_bytes = st_model_weight_bytes(&rank->model)};
    batch_bounds defaults = budget.on_cpu ? CPU_BOUNDS : CUDA_BOUNDS;
    rank->spec = step_spec(config, &rank->model, defaults);
    rank->tile_rows = defaults.tile_rows;
    if (!st_budget_check_weights(&budget, error) || !create_workspace(rank, others.peers, error) ||
        !load_weights(rank, config, folder, error) ||
        !create_pool(rank, &budget, others.peers, error))
        return false;
    rank->forward.step = rank->step;
    rank->forward.sampler = rank->sampler;
    rank->forward.cache = &rank->cache;
    kernels->step_record(rank->step, st_forward_run, &rank->forward);
    return kernels->finish(rank->device, error);
}

st_rank *st_rank_open(const st_config *config, st_worker_key worker, const char *model_folder,
                      st_error *error) {
    st_rank *rank = st_alloc(1, sizeof *rank);
    if (load(rank, config, worker, model_folder, error))
        return rank;
    st_rank_close(rank);
    return NULL;
}

static void close_device(st_rank *rank) {
    st_device *device = rank->device;
    const st_kernels *kernels = device->kernels;
    if (rank->cache.data)
        kernels->free(device, rank->cache.data);
    st_forward_free(&rank->forward);
    while (rank->link_count > 0)
        kernels->link->free(rank->links[--rank->link_count]);
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++)
        if (rank->results[i])
            kernels->host_free(device, rank->results[i]);
    if (rank->sampler)
        kernels->sampler_free(rank->sampler);
    if (rank->step)
        kernels->step_free(rank->step);
    kernels->close(device);
}

void st_rank_close(st_rank *rank) {
    if (rank->device)
        close_device(rank);
    free(rank);
}

void st_rank_forward(st_rank *rank, const st_batch_sequence *sequences, uint32_t count) {
    const st_kernels *kernels = rank->device->kernels;
    kernels->step_load(rank->step, sequences, count);
    kernels->step_run(rank->step, st_forward_run, &rank->forward);
}
