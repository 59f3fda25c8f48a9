#include "server/shared_gpu.h"

#include <stdio.h>
#include <unistd.h>

#include "base/log.h"

/* The first other worker on this one's card, or else itself. */
static uint32_t neighbour_of(const st_config *config, uint32_t worker) {
    int32_t device = config->workers[worker].devices[0];
    for (uint32_t i = 0; device != ST_DEVICE_CPU && i < config->worker_count; i++)
        if (i != worker && config->workers[i].devices[0] == device)
            return i;
    return worker;
}

static bool any_card_is_shared(const st_config *config) {
    for (uint32_t i = 0; i < config->worker_count; i++)
        if (neighbour_of(config, i) != i)
            return true;
    return false;
}

char *const *st_shared_gpu_variables(st_nccl_variables *storage, const st_config *config,
                                     uint32_t worker) {
    *storage = (st_nccl_variables){0};
    if (any_card_is_shared(config)) { /* their peers must use the same network */
        storage->list[0] = "NCCL_SOCKET_IFNAME=lo";
        storage->list[1] = "NCCL_IB_DISABLE=1";
    }
    if (neighbour_of(config, worker) != worker) {
        snprintf(storage->host_id, sizeof storage->host_id, "NCCL_HOSTID=stserve-%d-w%u",
                 (int)getpid(), worker);
        storage->list[2] = storage->host_id;
    }
    return storage->list;
}

void st_shared_gpu_warn(const st_config *config) {
    for (uint32_t i = 0; i < config->worker_count; i++)
        if (neighbour_of(config, i) < i)
            st_log(ST_LOG_WARNING,
                   "w%u and w%u share cuda:%d, which is slow: they take turns on it, and NCCL "
                   "runs over loopback; for speed, give the card one worker with the role \"both\"",
                   neighbour_of(config, i), i, config->workers[i].devices[0]);
}
