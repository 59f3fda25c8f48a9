/* Weights on a CUDA device: row-major, with their parts stacked. */
#pragma once

#include "kernels/cuda/gemm/codes.h"

struct st_matrix {
    uint16_t *weights; /* [features][inputs]; null if it has codes */
    st::Codes codes;
    uint32_t
        *column_inputs; /* for each column of the codes, the input that it multiplies; or null */
    uint32_t features, inputs;
    float *bias; /* or null */
    /* With `normed` and no `gain`, the gain is folded into the weights, and what is left of the
     * norm is one factor a row, which can be applied after the product. */
    bool normed, centered;
    bool norms_values, follows_projection;
    float *gain, *norm_bias;
    float *head_gains; /* the query norm's, the key norm's and any value norm's; or null */
    float
        gain_scale; /* for a kernel that rounds rows times `gain` before it has the norm's factor */
    float epsilon;
    st_gate gate; /* for `project_gated` */
    const st_matrix *only_reader;
    float unscale; /* multiplies every product: folded weights are scaled to stay in fp16's range */
};

namespace st {

st_matrix *matrix_create(st_device *device, const st_matrix_spec *spec, st_error *error);
void matrix_free(st_device *device, st_matrix *matrix);

/* Rows are read 16 bytes at a time, so this refuses a width that is not a multiple of 8. */
bool check_width(uint32_t inputs, st_error *error);

/* The vectors end to end, in fp32, padded to be read in fours. */
float *upload_vectors(Device *device, const st_tensor *vectors, size_t count, st_error *error,
                      float scale = 1);

} // namespace st
