/* Hopper's barriers, clusters and copy engine (TMA). */
#pragma once

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/cuda/warp.cuh"

namespace st::sm90 {

constexpr int WARPGROUP = 4 * WARP;

/* In shared memory. A phase ends when its arrivals are in and its expected bytes have landed. */
struct Barrier {
    uint64_t state;

    __device__ void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* One arrival for the whole warp. */
    __device__ void arrive_warp() {
        __syncwarp();
        if (lane_index() == 0)
            arrive();
    }

    /* At this barrier's twin in a block of the cluster. */
    __device__ void arrive_in(uint32_t block) {
        asm volatile(
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
            "r"(block)
            : "memory");
    }

    /* Once this thread's earlier cp.async copies have landed. */
    __device__ void arrive_after_copies() {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }

    __device__ void arrive_expecting(uint32_t bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* Until phase number `lap` has ended. Phase -1 has ended from the start. */
    __device__ void wait(uint32_t lap) {
        asm volatile("{ .reg .pred ended;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra again; }" ::"r"(shared_address(this)),
                     "r"(lap % 2)
                     : "memory");
    }
};

/* A place in a ring of stages. */
struct RingPlace {
    uint32_t stage = 0, lap = 0;

    __device__ void advance(uint32_t stages) {
        if (++stage == stages) {
            stage = 0;
            lap++;
        }
    }
};

/* Shows this thread's writes to shared memory to the copy engine and the tensor cores. */
__device__ inline void fence_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* After the barriers' init, before the threads meet. */
__device__ inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async();
}

__device__ inline void sync_threads(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void arrive_threads(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/* Orders no memory but published barriers, and so needs no slow fence. */
__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/* Shows each block's shared memory to the others. A full release would wait on global memory. */
__device__ inline void sync_cluster() {
#if CUDART_VERSION >= 12080
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    meet_cluster();
#else
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

/* The same place in the shared memory of a block of the cluster. */
template <typename T> __device__ inline const T *in_block(const T *local, uint32_t block) {
    return static_cast<const T *>(__cluster_map_shared_rank(local, block));
}

template <int REGISTERS> __device__ inline void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __device__ inline void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* An L2 policy for data that is read once, so that it does not push out what is read again. */
__device__ inline uint64_t read_once() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ inline void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* Both addresses and the size are multiples of 16. */
__device__ inline void load_bytes(void *to, Barrier &landed, const void *from, uint32_t bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&landed))
                 : "memory");
}

__device__ inline void load_bytes_once(void *to, Barrier &landed, const void *from,
                                       uint32_t bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(read_once())
                 : "memory");
}

#define ST_LOAD_BOX(rank)                                                                          \
    "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ inline void load_box(void *to, Barrier &landed, const CUtensorMap &map, int column,
                                int row) {
    asm volatile(ST_LOAD_BOX("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(row)
                 : "memory");
}

__device__ inline void load_box_once(void *to, Barrier &landed, const CUtensorMap &map, int column,
                                     int row) {
    asm volatile(ST_LOAD_BOX("2d") ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(
                     shared_address(to)),
                 "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(row), "l"(read_once())
                 : "memory");
}

/* From a map with three axes, at `row` on the first and `outer` on the last. */
__device__ inline void load_rows_once(void *to, Barrier &landed, const CUtensorMap &map, int row,
                                      int outer) {
    asm volatile(ST_LOAD_BOX("4d") ".L2::cache_hint [%0], [%1, {0, %3, 0, %5}], [%2], %4;" ::"r"(
                     shared_address(to)),
                 "l"(&map), "r"(shared_address(&landed)), "r"(row), "l"(read_once()), "r"(outer)
                 : "memory");
}

/* From a map with four axes, at `group` on the last, into both blocks of a cluster of two. */
__device__ inline void load_groups_for_both(void *to, Barrier &landed, const CUtensorMap &map,
                                            int column, int group) {
    asm volatile(
        ST_LOAD_BOX("5d") ".multicast::cluster [%0], [%1, {%3, 0, 0, 0, %4}], [%2], %5;" ::"r"(
            shared_address(to)),
        "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(group), "h"(uint16_t{3})
        : "memory");
}

#undef ST_LOAD_BOX

/* A byte's place in a box that has landed: the swizzle permutes each row's 16-byte pieces. */
__device__ inline uint32_t swizzled(uint32_t row, uint32_t byte) {
    return row * BOX_ROW_BYTES + (byte ^ row % 8 * 16);
}

} // namespace st::sm90
