#include "kernels/cpu/host.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/machine.h"
#include "base/memory.h"

enum { CACHE_LINE_BYTES = 64, HUGE_PAGE_BYTES = 2 << 20 };

st_memory_info st_cpu_host_memory(void) {
    st_machine_memory memory = st_machine_read_memory();
    return (st_memory_info){memory.total_bytes, memory.free_bytes};
}

uint32_t st_cpu_host_processors(void) {
    return st_machine_processors();
}

void *st_cpu_host_alloc(size_t bytes, st_error *error) {
    bool huge = bytes >= HUGE_PAGE_BYTES;
    void *memory = NULL;
    if ((huge && bytes > st_cpu_host_memory().free_bytes) ||
        posix_memalign(&memory, huge ? HUGE_PAGE_BYTES : CACHE_LINE_BYTES, ST_MAX(bytes, 1)) != 0) {
        st_error_set(error,
                     "cannot allocate %zu MiB of memory, with %llu MiB free; free some, or use a "
                     "smaller model, cache or number of workers",
                     bytes >> 20, (unsigned long long)(st_cpu_host_memory().free_bytes >> 20));
        return NULL;
    }
    /* Only advice: streaming weights through small pages costs a TLB miss every 4 KiB. */
    if (huge)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}
