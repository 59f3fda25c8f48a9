/* Weights on the CPU: 16-bit, in the panels that the inner loops stream through. */
#pragma once

#include "kernels/cpu/device.h"

typedef struct {
    const st_cpu_device *device;
    uint32_t outputs, depth, strips;
    uint16_t *weights;       /* [strips][ST_CPU_STRIP * depth]; outputs past the last are zero */
    float *biases;           /* [strips][ST_CPU_STRIP]; zero if it has none */
    float *gain, *norm_bias; /* of the norm before it; either may be NULL */
    float *query_gain, *key_gain; /* of the norms over each head, or NULL */
    float norm_epsilon;
    bool norm_centered;
} st_cpu_matrix;

static inline const st_cpu_matrix *st_cpu_matrix_of(const st_matrix *matrix) {
    return (const st_cpu_matrix *)matrix;
}

st_matrix *st_cpu_matrix_create(st_device *device, const st_matrix_spec *spec, st_error *error);
void st_cpu_matrix_free(st_device *device, st_matrix *matrix);

/* Applies the matrix's norm, if it has one, to a row from `widen`. */
void st_cpu_matrix_normalize(const st_cpu_matrix *matrix, float *row);

/* to[depth] = the weights of one output, or += them. */
void st_cpu_matrix_read(const st_cpu_matrix *matrix, uint16_t *to, uint32_t output);
void st_cpu_matrix_add(const st_cpu_matrix *matrix, uint16_t *to, uint32_t output);
