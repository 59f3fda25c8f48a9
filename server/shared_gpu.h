/* NCCL refuses two ranks on one card, unless each believes that it is on a host of its own. They
 * then talk over loopback, which is correct but slow. */
#pragma once

#include "base/config.h"

typedef struct {
    char host_id[64];
    char *list[4];
} st_nccl_variables;

/* What a worker's environment needs: NAME=VALUE strings that end in NULL, kept in `storage`. */
char *const *st_shared_gpu_variables(st_nccl_variables *storage, const st_config *config,
                                     uint32_t worker);

/* Logs a warning for each worker that shares its card with an earlier one. */
void st_shared_gpu_warn(const st_config *config);
