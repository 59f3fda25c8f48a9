/* What the checks found. It holds no pointer to the heap, so that a child process can fill it in.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef enum { ST_CHECK_OK, ST_CHECK_SKIPPED, ST_CHECK_WARNING, ST_CHECK_FAILED } st_verdict;

typedef struct {
    char check[16];
    st_verdict verdict;
    char detail[512];
    const char *remedy; /* a literal, or NULL */
} st_finding;

enum { ST_MAX_CHECKED_GPUS = 64, ST_MAX_FINDINGS = ST_MAX_CHECKED_GPUS + 32 };

typedef struct {
    st_finding items[ST_MAX_FINDINGS];
    size_t count;
    uint32_t gpu_count;
} st_findings;

ST_PRINTF(5)
void st_findings_add(st_findings *findings, const char *check, st_verdict verdict,
                     const char *remedy, const char *format, ...);

/* How the stserve that is checked was built. */
typedef struct {
    bool known;
    int cuda;                  /* 13000 is 13.0; 0 without CUDA */
    int64_t architectures[32]; /* 90 is sm_90 */
    size_t architecture_count;
} st_build;

/* `program` is NULL for the stserve beside this program, or else on the PATH. */
st_build st_check_build(st_findings *findings, const char *program);

/* The driver, each GPU, cuBLASLt and NCCL. They are loaded in a child, which may crash or hang. */
void st_check_gpus(st_findings *findings, const st_build *build, bool needs_gpu, int timeout_s);

/* It comes after the GPUs, whose number decides what the host needs. */
void st_check_host(st_findings *findings);
