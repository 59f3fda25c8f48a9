/* Opens the CPU back end, and holds its table, memory and events. */
#include "kernels/cpu/device.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/drafting.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/group.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/host_store.h"
#include "kernels/cpu/link.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/projection.h"
#include "kernels/cpu/recurrent.h"
#include "kernels/cpu/sampler.h"
#include "kernels/cpu/step.h"

struct st_event {
    _Atomic uint64_t mark;
};

static void close_device(st_device *base) {
    st_cpu_device *device = st_cpu_device_of(base);
    st_cpu_queue_free(device->queue);
    st_cpu_pool_free(device->pool);
    free(device);
}

static st_memory_info memory_info(st_device *device) {
    (void)device;
    return st_cpu_host_memory();
}

static void *allocate(st_device *device, size_t bytes, st_error *error) {
    (void)device;
    return st_cpu_host_alloc(bytes, error);
}

static void release(st_device *device, void *memory) {
    st_cpu_queue_drain(st_cpu_device_of(device)->queue);
    free(memory);
}

static void copy(st_device *device, void *to, const void *from, size_t bytes) {
    st_cpu_queue_drain(st_cpu_device_of(device)->queue);
    if (bytes > 0)
        memcpy(to, from, bytes);
}

static st_event *event_create(st_device *device) {
    (void)device;
    return st_alloc(1, sizeof(st_event));
}

static void event_free(st_device *device, st_event *event) {
    release(device, event);
}

static void event_record(st_device *device, st_event *event) {
    event->mark = st_cpu_queue_mark(st_cpu_device_of(device)->queue);
}

/* No command can fail, so waiting has nothing to report. */
static bool event_wait(st_device *device, st_event *event, st_error *error) {
    (void)error;
    st_cpu_queue_wait(st_cpu_device_of(device)->queue, event->mark);
    return true;
}

static bool finish(st_device *device, st_error *error) {
    (void)error;
    st_cpu_queue_drain(st_cpu_device_of(device)->queue);
    return true;
}

static const st_kernels KERNELS = {
    .close = close_device,
    .memory_info = memory_info,
    .alloc = allocate,
    .free = release,
    .host_alloc = allocate,
    .host_free = release,
    .upload = copy,
    .download = copy,
    .event_create = event_create,
    .event_free = event_free,
    .event_record = event_record,
    .event_wait = event_wait,
    .finish = finish,
    .matrix_create = st_cpu_matrix_create,
    .matrix_free = st_cpu_matrix_free,
    .step_create = st_cpu_step_create,
    .step_free = st_cpu_step_free,
    .step_load = st_cpu_step_load,
    .step_record = st_cpu_step_record,
    .step_run = st_cpu_step_run,
    .embed = st_cpu_embed,
    .add_positions = st_cpu_add_positions,
    .project_qkv = st_cpu_project_qkv,
    .attend = st_cpu_attend,
    .gather_outputs = st_cpu_gather_outputs,
    .normalize = st_cpu_normalize,
    .combine = st_cpu_combine,
    .scale = st_cpu_scale,
    .cap_logits = st_cpu_cap_logits,
    .project = st_cpu_project,
    .project_add = st_cpu_project_add,
    .project_gated = st_cpu_project_gated,
    .project_logits = st_cpu_project_logits,
    .sampler_create = st_cpu_sampler_create,
    .sampler_free = st_cpu_sampler_free,
    .sampler_reset = st_cpu_sampler_reset,
    .sample = st_cpu_sample,
    .experts = &st_cpu_experts,
    .recurrent = &st_cpu_recurrent,
    .drafting = &st_cpu_drafting,
    .link = &st_cpu_link,
    .host_store = &st_cpu_host_store,
    .group = &st_cpu_group,
};

static const st_cpu_simd *choose_simd(const char *name, st_error *error) {
    static const st_cpu_simd *const BEST_FIRST[] = {
#ifdef __x86_64__
        &st_cpu_avx512,
        &st_cpu_avx2,
#endif
        &st_cpu_plain,
    };
    char choices[64] = "";
    for (size_t i = 0; i < ST_COUNT(BEST_FIRST); i++) {
        const st_cpu_simd *simd = BEST_FIRST[i];
        if (!simd->supported())
            continue;
        if (!name || strcmp(name, simd->name) == 0)
            return simd;
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", used ? " or " : "", simd->name);
    }
    st_error_set(error, "this processor has no instruction set \"%s\"; use %s", name, choices);
    return NULL;
}

st_device *st_cpu_open(st_cpu_options options, st_error *error) {
    if (options.dtype == ST_DTYPE_FP32) {
        st_error_set(error, "the CPU back end does not store fp32; use fp16 or bf16");
        return NULL;
    }
    const st_cpu_simd *simd = choose_simd(options.instruction_set, error);
    if (!simd)
        return NULL;
    st_cpu_device *device = st_alloc(1, sizeof *device);
    device->base = (st_device){.kernels = &KERNELS, .backend = "cpu", .dtype = options.dtype};
    device->simd = simd;
    device->threads = options.threads ? options.threads : st_cpu_host_processors();
    snprintf(device->base.name, sizeof device->base.name, "%s, %u thread%s", simd->name,
             device->threads, device->threads == 1 ? "" : "s");
    device->pool = st_cpu_pool_create(device->threads, error);
    device->queue = device->pool ? st_cpu_queue_create(error) : NULL;
    if (device->queue)
        return &device->base;
    close_device(&device->base);
    return NULL;
}
