/* The CPU's entries for sampling; kernels/kernels.h says what each does. */
#pragma once

#include "kernels/kernels.h"

st_sampler *st_cpu_sampler_create(st_device *device, uint32_t slots, uint32_t vocabulary,
                                  st_error *error);
void st_cpu_sampler_free(st_sampler *handle);
void st_cpu_sampler_reset(st_sampler *handle, uint32_t slot, const st_sampler_history *history);
void st_cpu_sample(st_sampler *handle, st_sample_result *results, float *logits,
                   const st_sample_request *requests, uint32_t count);

/* For commands alone. */
int32_t st_cpu_sampler_last_token(const st_sampler *handle, uint32_t slot);
