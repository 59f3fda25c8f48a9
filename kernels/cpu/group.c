/* Everything passes through member 0, on the queue's thread. */
#include "kernels/cpu/group.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/cpu/device.h"

enum { PIECE = 16 << 10 }; /* elements summed at a time */

struct st_group {
    st_cpu_device *device;
    st_group_options options;
    uint16_t received[PIECE];
    float addends[PIECE], sums[PIECE];
};

typedef struct {
    st_group *group;
    uint16_t *x;
    uint64_t count;
} vector_command;

typedef struct {
    st_group *group;
    float *whole, *part;
    uint32_t rows, widths[];
} gather_command;

static st_group *group_open(st_device *device, st_group_options options, st_error *error) {
    (void)error;
    st_group *group = st_alloc(1, sizeof *group);
    group->device = st_cpu_device_of(device);
    group->options = options;
    return group;
}

static void group_close(st_group *group) {
    st_cpu_queue_drain(group->device->queue);
    free(group);
}

/* Either this member or the other is member 0. */
static void pass(const st_group *group, uint32_t other, bool sending, void *data, uint64_t bytes) {
    const st_group_options *options = &group->options;
    st_link_end end = {options->sockets[other ? other - 1 : 0], sending, options->timeout_s};
    st_error error;
    if (!st_link_pass_bytes(end, data, bytes, &error))
        options->lost(&error);
}

static void run_share(const void *arguments) {
    const vector_command *share = arguments;
    const st_group *group = share->group;
    if (group->options.member > 0)
        pass(group, 0, false, share->x, share->count * sizeof *share->x);
    for (uint32_t other = 1; group->options.member == 0 && other < group->options.size; other++)
        pass(group, other, true, share->x, share->count * sizeof *share->x);
}

static void sum_piece(st_group *group, uint16_t *x, uint32_t count) {
    const st_cpu_simd *simd = group->device->simd;
    st_dtype dtype = group->device->base.dtype;
    simd->widen(dtype, group->sums, PIECE, x, 1, count);
    for (uint32_t other = 1; other < group->options.size; other++) {
        pass(group, other, false, group->received, count * sizeof *x);
        simd->widen(dtype, group->addends, PIECE, group->received, 1, count);
        for (uint32_t i = 0; i < count; i++)
            group->sums[i] += group->addends[i];
    }
    simd->narrow(dtype, x, group->sums, count);
}

static void run_sum(const void *arguments) {
    const vector_command *sum = arguments;
    st_group *group = sum->group;
    if (group->options.member > 0)
        pass(group, 0, true, sum->x, sum->count * sizeof *sum->x);
    for (uint64_t first = 0; group->options.member == 0 && first < sum->count; first += PIECE)
        sum_piece(group, sum->x + first, (uint32_t)ST_MIN(sum->count - first, PIECE));
    run_share(arguments);
}

static void run_gather(const void *arguments) {
    const gather_command *gather = arguments;
    const st_group *group = gather->group;
    uint32_t member = group->options.member;
    size_t rows = gather->rows, total = 0, first = 0;
    if (member > 0) {
        pass(group, 0, true, gather->part, rows * gather->widths[member] * sizeof(float));
        return;
    }
    for (uint32_t other = 0; other < group->options.size; other++)
        total += gather->widths[other];
    for (uint32_t other = 0; other < group->options.size; other++) {
        size_t width = gather->widths[other];
        if (other > 0)
            pass(group, other, false, gather->part, rows * width * sizeof(float));
        for (size_t row = 0; row < rows; row++)
            memcpy(gather->whole + row * total + first, gather->part + row * width,
                   width * sizeof(float));
        first += width;
    }
}

static void group_sum(st_group *group, void *x, uint64_t count) {
    vector_command sum = {group, x, count};
    st_cpu_queue_push(group->device->queue, run_sum, &sum, sizeof sum);
}

static void group_share(st_group *group, void *x, uint64_t count) {
    vector_command share = {group, x, count};
    st_cpu_queue_push(group->device->queue, run_share, &share, sizeof share);
}

static void group_gather(st_group *group, float *whole, float *part, uint32_t rows,
                         const uint32_t *widths) {
    size_t width_bytes = group->options.size * sizeof *widths;
    gather_command *gather =
        st_cpu_queue_begin(group->device->queue, run_gather, sizeof *gather + width_bytes);
    gather->group = group;
    gather->whole = whole;
    gather->part = part;
    gather->rows = rows;
    memcpy(gather->widths, widths, width_bytes);
    st_cpu_queue_commit(group->device->queue);
}

const st_group_calls st_cpu_group = {group_open, group_close, group_sum, group_share, group_gather};
