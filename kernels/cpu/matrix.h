/* Weights on the CPU: 16-bit, in the panels that the inner loops stream through. */
#pragma once

#include "kernels/cpu/device.h"

typedef struct {
    const st_cpu_device *device;
    uint32_t outputs, depth, strips;
    uint16_t *weights; /* [strips][ST_CPU_STRIP * depth]; outputs past the last are zero */
    float *biases;     /* [strips][ST_CPU_STRIP]; zero if it has none */
    float *gain;       /* of the norm before it, or NULL */
    float norm_epsilon;
} st_cpu_matrix;

static inline const st_cpu_matrix *st_cpu_matrix_of(const st_matrix *matrix) {
    return (const st_cpu_matrix *)matrix;
}

st_matrix *st_cpu_matrix_create(st_device *device, const st_matrix_spec *spec, st_error *error);
void st_cpu_matrix_free(st_device *device, st_matrix *matrix);

/* to[depth] = the weights of one output. */
void st_cpu_matrix_read(const st_cpu_matrix *matrix, uint16_t *to, uint32_t output);
