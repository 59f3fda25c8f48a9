/* A CUDA device, as the files of this back end see it. */
#pragma once

#include <cuda_runtime.h>
#include <unordered_map>
#include <vector>

extern "C" {
#include "base/memory.h"
#include "kernels/kernels.h"
}

namespace st {

struct Blas;
struct Links;

/* The scratch memory that a step needs for the weights loaded so far. */
struct ScratchNeeds {
    size_t staged_width;     /* the most inputs that a product reorders or quantises */
    size_t expanded_weights; /* the largest matrix that is expanded whole */
    bool reordered_experts, fp8_experts, experts_gate_apart, shared_expert_apart;

    bool operator==(const ScratchNeeds &other) const {
        return staged_width == other.staged_width && expanded_weights == other.expanded_weights &&
               reordered_experts == other.reordered_experts && fp8_experts == other.fp8_experts &&
               experts_gate_apart == other.experts_gate_apart &&
               shared_expert_apart == other.shared_expert_apart;
    }
};

struct Device : st_device {
    int ordinal;
    int multiprocessors;
    int persistent_blocks; /* for a kernel whose blocks keep a multiprocessor each to its end */
    int architecture;      /* that the portable kernels were compiled for: 80 is sm_80 */
    size_t shared_bytes;   /* the most that one block may have */
    size_t l2_bytes;
    bool sm90; /* the tuned tier is in use */
    cudaStream_t stream;
    Blas *blas;
    Links *links;
    ScratchNeeds needs;
    std::vector<st_step *> steps; /* whose scratch memory grows with the needs */
    bool has_codes;
    char *upload_staging;  /* pinned, once weights have needed it */
    bool next_starts_late; /* the next kernel may not overlap the last work that was queued */
    bool failed;
    st_error failure;
    std::unordered_map<const void *, size_t> shared_granted; /* to each kernel launched so far */
};

inline Device *cuda_device(st_device *device) {
    return static_cast<Device *>(device);
}

/* For the queueing thread: keeps the device's first failure, naming `what`. True on success. */
bool check(Device *device, cudaError_t status, const char *what);

/* Keeps `error` as the device's failure, unless it has one. */
void fail(Device *device, const st_error &error);

/* For any thread: fills `error` on failure. True on success. */
bool succeeded(cudaError_t status, const char *what, st_error *error);

/* For any thread whose current device this is. */
bool measure_memory(int ordinal, st_memory_info *memory, st_error *error);

/* Device memory and mapped, pinned host memory, with an error that gives the sizes. */
void *device_alloc(st_device *device, size_t bytes, st_error *error);
void *host_alloc(st_device *device, size_t bytes, st_error *error);

template <typename T> bool allocate(Device *device, T **to, size_t count, st_error *error) {
    *to = static_cast<T *>(device_alloc(device, count * sizeof(T), error));
    return *to != nullptr;
}

template <typename T> bool allocate_zeros(Device *device, T **to, size_t count, st_error *error) {
    if (allocate(device, to, count, error))
        check(device, cudaMemsetAsync(*to, 0, count * sizeof(T), device->stream),
              "clearing memory");
    return *to != nullptr;
}

} // namespace st
