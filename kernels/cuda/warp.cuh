/* The warp's width, and everything that moves values across one. */
#pragma once

namespace st {

constexpr int WARP = 32;

template <typename T> __device__ inline T warp_read(T value, int lane) {
    return __shfl_sync(~0U, value, lane);
}

template <typename T> __device__ inline T warp_exchange(T value, int lane_mask) {
    return __shfl_xor_sync(~0U, value, lane_mask);
}

/* Over each aligned group of LANES lanes; every lane gets the result. */
template <int LANES = WARP, typename T> __device__ inline T warp_sum(T value) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2)
        value += warp_exchange(value, mask);
    return value;
}

template <int LANES = WARP, typename T> __device__ inline T warp_max(T value) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2)
        value = max(value, warp_exchange(value, mask));
    return value;
}

__device__ inline int lane_index() {
    return threadIdx.x % WARP;
}

/* Through a shuffle, so that the compiler knows it to be uniform. */
__device__ inline int warp_index() {
    return warp_read<int>(threadIdx.x / WARP, 0);
}

} // namespace st
