/* What the CUDA back end was compiled with. Asking loads no driver. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int toolkit;              /* 13000 is 13.0; 0 in a build without CUDA */
    const int *architectures; /* 900 is sm_90 */
    size_t architecture_count;
} st_cuda_build;

st_cuda_build st_cuda_build_info(void);

#ifdef __cplusplus
}
#endif
