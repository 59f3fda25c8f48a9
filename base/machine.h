/* What this machine, and the control groups that the process is in, leave for it. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t total_bytes, free_bytes;
} st_machine_memory;

/* File pages that the system can drop count as free. */
st_machine_memory st_machine_read_memory(void);

uint32_t st_machine_processors(void);

/* Lets the process open as many files as it can be allowed, and returns how many. */
uint64_t st_machine_raise_file_limit(void);
