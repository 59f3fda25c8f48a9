/* Collectives among some of one worker's ranks: NCCL between GPUs, sockets between CPUs.
 *
 * They are queued like any other operation, and may be recorded with a step. All members make the
 * same calls in the same order. A group is never repaired: its worker is restarted, so what ends a
 * wait for a lost member is the end of the process. */
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef struct st_device st_device;
typedef struct st_group st_group;

typedef struct {
    uint32_t size, member;
    /* Connected stream sockets, borrowed until the group is closed: at member 0, one to each other
     * member in order; at the others, one to member 0. */
    const int *sockets;
    double timeout_s; /* for a wait on one of them */
    /* Called on any thread when a socket fails in mid-operation. It does not return. */
    void (*lost)(const st_error *why);
} st_group_options;

typedef struct st_group_calls {
    /* Waits for the other members. It takes all the memory that the group will need. */
    st_group *(*open)(st_device *device, st_group_options options, st_error *error);
    /* After every step that recorded it has been freed. */
    void (*close)(st_group *group);

    /* x = the sum of every member's x, in 16-bit elements. On the CPU it is summed in fp32 and in
     * the members' order, so an element does not depend on what is summed beside it. */
    void (*sum)(st_group *group, void *x, uint64_t count);
    /* x = member 0's x. */
    void (*share)(st_group *group, void *x, uint64_t count);
    /* Puts each member's part[rows][widths[member]] side by side in member 0's `whole`. No width is
     * above member 0's, whose `part` is overwritten. */
    void (*gather)(st_group *group, float *whole, float *part, uint32_t rows,
                   const uint32_t *widths);
} st_group_calls;
