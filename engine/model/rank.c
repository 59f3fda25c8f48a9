#include "engine/model/rank.h"

#include <stdlib.h>

#include "base/link_memory.h"
#include "base/memory.h"
#include "engine/kv/pool_size.h"
#include "engine/model/spec.h"
#include "engine/parallel/rendezvous.h"
#include "kernels/cpu/host.h"
#include "models/digests.h"
#include "models/footprint.h"

typedef struct {
    uint32_t rows, sequences, tile_rows;
} batch_bounds;

static const batch_bounds CPU_BOUNDS = {256, 64, 8},
                          CUDA_BOUNDS = {ST_GPU_BATCH_ROWS, ST_GPU_BATCH_SEQUENCES, 128};

/* Unless the config says otherwise: far longer than the longest step. */
static const double CPU_DEADLINE_S = 1800, CUDA_DEADLINE_S = 120;

typedef struct {
    uint32_t on_device, in_pool_on_device; /* ranks, this one included */
    uint32_t on_host;                      /* those of its own worker */
    bool has_peers;
    bool migrates; /* in the normal course, and not only to drain */
} neighbours;

static st_layout layout_of(const st_worker_config *worker) {
    return (st_layout){worker->tensor_parallel, worker->pipeline_parallel};
}

static neighbours count_neighbours(const st_rank *rank, const st_config *config,
                                   const st_rank_place *place) {
    const st_worker_config *self = &config->workers[place->worker];
    uint32_t per_host = st_worker_ranks_per_host(self);
    neighbours count = {.on_device = 1,
                        .in_pool_on_device = 1,
                        .on_host = per_host,
                        .has_peers = place->has_unknown_peers || config->worker_count > 1,
                        .migrates = place->has_unknown_peers && self->role != ST_ROLE_BOTH};
    for (uint32_t i = 0; i < config->worker_count; i++) {
        const st_worker_config *other = &config->workers[i];
        bool same_pool = (other->role == ST_ROLE_PREFILL) == (self->role == ST_ROLE_PREFILL);
        count.migrates |= !same_pool || (config->rebalancer.enabled && other != self);
        for (uint32_t number = 0; number < other->device_count; number++) {
            bool itself = other == self && number == rank->number;
            bool same_host = other != self || number / per_host == rank->number / per_host;
            bool same_device =
                !itself && same_host && other->devices[number] == self->devices[rank->number];
            count.on_device += same_device;
            count.in_pool_on_device += same_device && same_pool;
        }
    }
    return count;
}

static st_device *open_device(const st_rank *rank, const st_config *config, int32_t ordinal,
                              neighbours others, st_error *error) {
    st_dtype dtype = rank->model.dtype;
    if (config->dtype != ST_PRECISION_AUTO)
        dtype = config->dtype == ST_PRECISION_BF16 ? ST_DTYPE_BF16 : ST_DTYPE_FP16;
    if (ordinal != ST_DEVICE_CPU)
        return st_cuda_open((st_cuda_options){.dtype = dtype,
                                              .ordinal = ordinal,
                                              .portable = config->cuda.portable,
                                              .migrates = others.migrates},
                            error);
    /* Each pool may use every core, since a lone request keeps only one of the two busy. */
    uint32_t threads = config->cpu.threads ? config->cpu.threads / others.on_host
                                           : st_cpu_host_processors() / others.in_pool_on_device;
    return st_cpu_open((st_cpu_options){.dtype = dtype, .threads = ST_MAX(threads, 1)}, error);
}

static st_step_spec step_spec(const st_rank *rank, const st_config *config, batch_bounds defaults) {
    const st_model *model = &rank->model;
    const st_cache_layout *layout = &rank->pool.plan.layout;
    uint32_t rows = config->batch.rows;
    if (rows == 0)
        rows = ST_MAX(defaults.rows, config->batch.sequences);
    uint32_t sequences = config->batch.sequences ? config->batch.sequences : defaults.sequences;
    sequences = ST_MIN(sequences, rows);
    st_step_spec bounds = {
        .max_rows = rows,
        .max_sequences = sequences,
        .max_outputs = sequences,
        .max_context = config->max_context ? config->max_context : model->max_positions,
        .block_tokens = config->cache.block_tokens,
        .lanes = st_cache_layout_lanes(layout),
        .window_lanes = layout->pages[ST_CACHE_WINDOW],
        .state_pages = layout->pages[ST_CACHE_STATE],
    };
    return st_forward_spec(model, &rank->slice, bounds);
}

static bool create_sampler(st_rank *rank, st_error *error) {
    st_device *device = rank->device;
    const st_kernels *kernels = device->kernels;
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
    return true;
}

/* Workers that only drain into each other can do without links, by recomputing. */
static bool prepare_links(st_rank *rank, neighbours others, st_error *error) {
    return !others.has_peers || rank->device->kernels->link->prepare(rank->device, error) ||
           !others.migrates;
}

static bool create_workspace(st_rank *rank, neighbours others, st_error *error) {
    rank->step = rank->device->kernels->step_create(rank->device, &rank->spec, error);
    return rank->step && (rank->number > 0 || create_sampler(rank, error)) &&
           prepare_links(rank, others, error);
}

static const char *drafter_folder(const st_rank_place *place, const char *model_folder) {
    return place->draft_folder ? place->draft_folder : model_folder;
}

/* Every rank reads the drafter's description, since a head's streams come from all of them. */
static bool read_drafter(st_rank *rank, const st_config *config, const st_rank_place *place,
                         const char *folder, st_error *error) {
    st_drafter_model *described = &rank->drafter_model;
    if (!st_speculation_has_drafter(place->speculation))
        return true;
    if (!st_drafter_read(described, place->speculation, drafter_folder(place, folder), &rank->model,
                         config, error))
        return false;
    rank->drafter_page_bytes =
        st_drafter_page_bytes(described, config->cache.dtype, config->cache.block_tokens);
    return true;
}

static bool load_drafter(st_rank *rank, const st_rank_place *place, st_drafter_setup setup,
                         st_error *error) {
    if (!st_speculation_has_drafter(place->speculation) || rank->number > 0)
        return true;
    rank->drafter = st_drafter_load(setup, error);
    return rank->drafter && st_digest_check_stamp(setup.folder, place->draft_stamp, error);
}

/* The checkpoint is checked and measured before the device is given anything. */
static bool load_weights(st_rank *rank, const st_rank_place *place, const char *folder,
                         neighbours others, st_memory_budget *budget, st_error *error) {
    st_checkpoint *checkpoint =
        st_checkpoint_open(&rank->model, folder, budget->config->dummy_weights, error);
    if (!checkpoint)
        return false;
    const char *quantization = st_checkpoint_quantization(checkpoint);
    rank->weights = quantization ? quantization : st_dtype_name(rank->device->dtype);
    budget->weight_bytes = st_checkpoint_bytes(checkpoint, &rank->slice);
    st_drafter_setup drafter = {.described = &rank->drafter_model,
                                .folder = drafter_folder(place, folder),
                                .target = &rank->forward,
                                .target_checkpoint = checkpoint,
                                .budget = budget};
    bool loaded =
        st_budget_check_weights(budget, error) && create_workspace(rank, others, error) &&
        st_forward_load(&rank->forward, rank->device, &rank->spec, &rank->model, &rank->slice,
                        &rank->pool, rank->drafter_model.taps, checkpoint, error) &&
        load_drafter(rank, place, drafter, error);
    st_checkpoint_close(checkpoint);
    return loaded;
}

static bool create_pool(st_rank *rank, const st_memory_budget *budget, st_error *error) {
    const st_kernels *kernels = rank->device->kernels;
    const st_model *model = &rank->model;
    const st_slice *slice = &rank->slice;
    st_kv_pool *pool = &rank->pool;
    st_pool_needs needs = {
        .free_bytes = kernels->memory_info(rank->device).free_bytes,
        .activation_bytes = rank->forward.activation_bytes,
        .reserved_bytes = budget->on_cpu ? 0 : st_link_memory_bytes(budget->links),
        .layout = pool->plan.layout,
        .page_bytes = st_cache_plan_page_bytes(&pool->plan, model, slice) +
                      (rank->drafter ? rank->drafter_page_bytes : 0),
        .context_tokens = rank->spec.max_context,
        .sequences = rank->spec.max_sequences,
    };
    uint32_t pages = st_budget_pool_pages(budget, needs, error);
    if (pages == 0)
        return false;
    if (st_kv_pool_create(pool, rank->device, model, slice, st_rendezvous_pages(rank, pages),
                          error) &&
        (!rank->drafter || st_drafter_create_cache(rank->drafter, error)))
        return true;
    st_error_prefix(error, "the KV pool (lower cache.memory_fraction or cache.blocks)");
    return false;
}

static bool record_steps(st_rank *rank, st_error *error) {
    const st_kernels *kernels = rank->device->kernels;
    rank->forward.step = rank->step;
    rank->forward.sampler = rank->sampler;
    kernels->step_record(rank->step, st_forward_run, &rank->forward);
    if (rank->drafter)
        st_drafter_record(rank->drafter);
    return kernels->finish(rank->device, error);
}

/* All that needs the other ranks, once they have loaded, however long that takes. */
static bool join(st_rank *rank, const st_memory_budget *budget, double deadline_s,
                 st_error *error) {
    st_rendezvous_roster(rank);
    if (rank->followers)
        st_followers_begin_work(rank->followers);
    bool joined = st_rendezvous_groups(rank, deadline_s, error) &&
                  create_pool(rank, budget, error) && record_steps(rank, error);
    if (rank->followers)
        st_followers_end_work(rank->followers);
    return joined;
}

static bool load(st_rank *rank, const st_config *config, const st_rank_place *place,
                 const char *folder, st_error *error) {
    const st_worker_config *self = &config->workers[place->worker];
    int32_t ordinal = self->devices[place->number];
    double deadline_s = ordinal == ST_DEVICE_CPU ? CPU_DEADLINE_S : CUDA_DEADLINE_S;
    rank->step_timeout_s =
        config->limits.step_timeout_s > 0 ? config->limits.step_timeout_s : deadline_s;
    deadline_s = ST_MAX(deadline_s, rank->step_timeout_s); /* loading is never hurried */
    rank->open_timeout_s = deadline_s;
    rank->number = place->number;
    rank->listener = place->listener;
    if (rank->number > 0)
        rank->leader = st_follower_socket_open(place->follower_sockets[0]);
    else
        rank->followers = st_followers_create(place->follower_sockets, self->device_count - 1,
                                              &rank->spec, deadline_s);
    if (!st_model_read_configured(&rank->model, folder, config, error) ||
        !st_layout_check(layout_of(self), &rank->model, error))
        return false;
    rank->slice = st_slice_of(&rank->model, layout_of(self), rank->number);
    rank->pool.plan =
        st_cache_plan_of(&rank->model, config->cache.dtype, config->cache.block_tokens);
    neighbours others = count_neighbours(rank, config, place);
    rank->device = open_device(rank, config, ordinal, others, error);
    if (!rank->device || !read_drafter(rank, config, place, folder, error))
        return false;
    st_memory_budget budget = {
        .config = config,
        .on_cpu = ordinal == ST_DEVICE_CPU,
        .restarted = place->restarted,
        .ranks_on_device = others.on_device,
        .links = st_footprint_links(config, &rank->model, place->worker, place->number),
        .at_open = rank->device->kernels->memory_info(rank->device)};
    batch_bounds defaults = budget.on_cpu ? CPU_BOUNDS : CUDA_BOUNDS;
    rank->spec = step_spec(rank, config, defaults);
    rank->tile_rows = defaults.tile_rows;
    rank->on_cpu = budget.on_cpu;
    return load_weights(rank, place, folder, others, &budget, error) &&
           st_digest_check_stamp(folder, place->files_stamp, error) &&
           join(rank, &budget, deadline_s, error);
}

st_rank *st_rank_open(const st_config *config, const st_rank_place *place, const char *model_folder,
                      st_error *error) {
    st_rank *rank = st_alloc(1, sizeof *rank);
    if (load(rank, config, place, model_folder, error))
        return rank;
    st_rank_close(rank);
    return NULL;
}

static void close_device(st_rank *rank) {
    st_device *device = rank->device;
    const st_kernels *kernels = device->kernels;
    if (rank->drafter)
        st_drafter_free(rank->drafter);
    if (rank->pool.whole.data)
        kernels->free(device, rank->pool.whole.data);
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++)
        if (rank->results[i])
            kernels->host_free(device, rank->results[i]);
    if (rank->sampler)
        kernels->sampler_free(rank->sampler);
    if (rank->step)
        kernels->step_free(rank->step);
    st_rendezvous_disband(rank);
    st_forward_free(&rank->forward);
    kernels->close(device);
}

void st_rank_close(st_rank *rank) {
    if (rank->followers)
        st_followers_free(rank->followers);
    if (rank->device)
        close_device(rank);
    if (rank->number > 0)
        st_follower_socket_close(&rank->leader);
    free(rank);
}

uint64_t st_rank_page_bytes(const st_rank *rank) {
    return st_cache_plan_page_bytes(&rank->pool.plan, &rank->model, NULL) +
           rank->drafter_page_bytes;
}

void st_rank_forward(st_rank *rank, const st_batch_sequence *sequences, uint32_t count) {
    const st_kernels *kernels = rank->device->kernels;
    kernels->step_load(rank->step, sequences, count);
    kernels->step_run(rank->step, st_forward_run, &rank->forward);
}
