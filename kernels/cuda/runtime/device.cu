/* Opening a CUDA device, its memory and queue, and the back end's table of operations. */
#include <stdio.h>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/comm/group.h"
#include "kernels/cuda/comm/host_store.h"
#include "kernels/cuda/comm/link.h"
#include "kernels/cuda/drafting.h"
#include "kernels/cuda/elementwise.h"
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/gemm/blas.h"
#include "kernels/cuda/gemm/projection.h"
#include "kernels/cuda/recurrent/recurrent.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/runtime/launch.cuh"
#include "kernels/cuda/sampling/sampler.h"

extern "C" {
#include "base/machine.h"
}

namespace st {

bool succeeded(cudaError_t status, const char *what, st_error *error) {
    if (status == cudaSuccess)
        return true;
    cudaGetLastError();
    return st_fail(error, "CUDA failed in %s: %s", what, cudaGetErrorString(status));
}

void fail(Device *device, const st_error &error) {
    if (!device->failed)
        device->failure = error;
    device->failed = true;
}

bool check(Device *device, cudaError_t status, const char *what) {
    st_error error;
    if (succeeded(status, what, &error))
        return true;
    fail(device, error);
    return false;
}

static bool grant_shared_memory(Device *device, const Launch &shape, const void *kernel) {
    auto [granted, first] = device->shared_granted.try_emplace(kernel, 0);
    // Kernels overlap on a multiprocessor only if they divide its L1 and shared memory alike.
    if (first && device->sm90 &&
        !check(device,
               cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               shape.name))
        return false;
    if (shape.shared_bytes <= granted->second)
        return true;
    if (shape.shared_bytes > device->shared_bytes) {
        st_error error;
        st_error_set(&error, "the kernel %s needs %zu bytes of shared memory, but %s has %zu",
                     shape.name, shape.shared_bytes, device->name, device->shared_bytes);
        fail(device, error);
        return false;
    }
    granted->second = shape.shared_bytes;
    return check(device,
                 cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      static_cast<int>(shape.shared_bytes)),
                 shape.name);
}

void launch_untyped(Device *device, const Launch &shape, const void *kernel, void **arguments) {
    if (device->failed || !grant_shared_memory(device, shape, kernel))
        return;
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    bool overlap = device->sm90 && !device->next_starts_late;
    device->next_starts_late = false;
    if (overlap) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {shape.cluster, 1, 1};
    }
    cudaLaunchConfig_t config = {shape.grid,     shape.block, shape.shared_bytes,
                                 device->stream, attributes,  count};
    check(device, cudaLaunchKernelExC(&config, kernel, arguments), shape.name);
}

// An integrated GPU shares the host's memory, of which CUDA counts the page cache as used.
bool measure_memory(int ordinal, st_memory_info *memory, st_error *error) {
    const char *what = "measuring memory";
    size_t free_bytes = 0, total_bytes = 0;
    int integrated = 0;
    bool measured =
        succeeded(cudaMemGetInfo(&free_bytes, &total_bytes), what, error) &&
        succeeded(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, ordinal), what, error);
    *memory = {total_bytes, integrated ? st_machine_read_memory().free_bytes : free_bytes};
    return measured;
}

static st_memory_info memory_info(st_device *device) {
    st_memory_info memory = {};
    st_error error;
    if (!measure_memory(cuda_device(device)->ordinal, &memory, &error))
        fail(cuda_device(device), error);
    return memory;
}

void *device_alloc(st_device *device, size_t bytes, st_error *error) {
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, ST_MAX(bytes, 1));
    if (!succeeded(status, "allocating device memory", error) &&
        status == cudaErrorMemoryAllocation)
        st_error_set(error, "%s is out of memory: %.1f MiB are needed and %.1f MiB are free",
                     device->name, bytes / 1048576.0, memory_info(device).free_bytes / 1048576.0);
    return memory;
}

void *host_alloc(st_device *, size_t bytes, st_error *error) {
    void *memory = nullptr;
    cudaError_t status = cudaHostAlloc(&memory, ST_MAX(bytes, 1), cudaHostAllocMapped);
    if (status != cudaSuccess) {
        succeeded(status, "pinning host memory", error);
        st_error_prefix(error, "%.1f MiB", bytes / 1048576.0);
    }
    return memory;
}

static bool finish(st_device *base, st_error *error) {
    Device *device = cuda_device(base);
    check(device, cudaStreamSynchronize(device->stream), "a queued operation");
    if (device->failed)
        *error = device->failure;
    return !device->failed;
}

static void device_free(st_device *device, void *memory) {
    check(cuda_device(device), cudaFree(memory), "freeing device memory");
}

static void host_free(st_device *device, void *memory) {
    check(cuda_device(device), cudaFreeHost(memory), "freeing pinned memory");
}

static void copy(st_device *base, void *to, const void *from, size_t bytes) {
    Device *device = cuda_device(base);
    check(device, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device->stream), "a copy");
    check(device, cudaStreamSynchronize(device->stream), "a queued operation");
}

} // namespace st

struct st_event {
    cudaEvent_t event;
    bool failed; /* the device had, when this was recorded; its failure never changes after that */
};

namespace st {

static st_event *event_create(st_device *device) {
    auto *event = new st_event();
    check(cuda_device(device), cudaEventCreateWithFlags(&event->event, cudaEventDisableTiming),
          "creating an event");
    return event;
}

static void event_free(st_device *, st_event *event) {
    if (event && event->event)
        cudaEventDestroy(event->event);
    delete event;
}

static void event_record(st_device *base, st_event *event) {
    Device *device = cuda_device(base);
    check(device, cudaEventRecord(event->event, device->stream), "recording an event");
    event->failed = device->failed;
}

static bool event_wait(st_device *device, st_event *event, st_error *error) {
    if (event->failed) {
        *error = cuda_device(device)->failure;
        return false;
    }
    return succeeded(cudaSetDevice(cuda_device(device)->ordinal), "choosing a device", error) &&
           succeeded(cudaEventSynchronize(event->event), "a queued operation", error);
}

static void close(st_device *base) {
    Device *device = cuda_device(base);
    if (device->stream)
        cudaStreamSynchronize(device->stream);
    links_free(device->links);
    blas_close(device->blas);
    cudaFreeHost(device->upload_staging);
    if (device->stream)
        cudaStreamDestroy(device->stream);
    delete device;
}

static st_kernels make_table() {
    st_kernels table = {};
    table.close = close;
    table.memory_info = memory_info;
    table.alloc = device_alloc;
    table.free = device_free;
    table.host_alloc = host_alloc;
    table.host_free = host_free;
    table.upload = table.download = copy;
    table.event_create = event_create;
    table.event_free = event_free;
    table.event_record = event_record;
    table.event_wait = event_wait;
    table.finish = finish;
    table.matrix_create = matrix_create;
    table.matrix_free = matrix_free;
    table.step_create = step_create;
    table.step_free = step_free;
    table.step_load = step_load;
    table.step_record = step_record;
    table.step_run = step_run;
    table.embed = embed;
    table.project_qkv = project_qkv;
    table.attend = attend;
    table.add_positions = add_positions;
    table.normalize = normalize;
    table.combine = combine;
    table.scale = scale;
    table.project = project;
    table.gather_outputs = gather_outputs;
    table.project_add = project_add;
    table.project_gated = project_gated;
    table.project_logits = project_logits;
    table.cap_logits = cap_logits;
    table.sampler_create = sampler_create;
    table.sampler_free = sampler_free;
    table.sampler_reset = sampler_reset;
    table.sample = sample;
    table.experts = &EXPERTS;
    table.recurrent = &RECURRENT;
    table.drafting = &DRAFTING;
    table.link = &NCCL_LINK;
    table.host_store = &PINNED_STORE;
    table.group = &NCCL_GROUP;
    return table;
}

static __global__ void probe() {
}

static bool set_up(Device *device, const st_cuda_options &options, st_error *error) {
    cudaDeviceProp card;
    if (!succeeded(cudaSetDevice(options.ordinal), "opening the device", error) ||
        !succeeded(cudaGetDeviceProperties(&card, options.ordinal), "reading the device", error))
        return false;
    snprintf(device->name, sizeof device->name, "%s", card.name);
    if (card.major < 7)
        return st_fail(error, "%s has compute capability %d.%d, and 7.0 or later is needed",
                       card.name, card.major, card.minor);
    cudaFuncAttributes built;
    if (cudaFuncGetAttributes(&built, probe) != cudaSuccess)
        return st_fail(error, "this build has no code for %s; rebuild with CUDA_ARCH=%d%d",
                       card.name, card.major, card.minor);
    if (built.ptxVersion < 80 && options.dtype == ST_DTYPE_BF16)
        return st_fail(
            error,
            "bf16 needs compute capability 8.0, and the code for %s is for %d.%d; use --dtype fp16",
            card.name, built.ptxVersion / 10, built.ptxVersion % 10);
    device->architecture = built.ptxVersion;
    device->ordinal = options.ordinal;
    device->dtype = options.dtype;
    device->multiprocessors = card.multiProcessorCount;
    device->persistent_blocks =
        card.multiProcessorCount - (options.migrates ? LINK_MULTIPROCESSORS : 0);
    device->shared_bytes = card.sharedMemPerBlockOptin;
    device->l2_bytes = card.l2CacheSize;
    // Overlapped launches are safe only if the kernels that both tiers share have their waits.
    device->sm90 = card.major == 9 && device->architecture >= 90 && !options.portable;
    device->backend = device->sm90 ? "cuda-sm90" : "cuda";
    if (!succeeded(cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking),
                   "creating a stream", error))
        return false;
    device->blas = blas_open(device, error);
    return device->blas != nullptr;
}

} // namespace st

uint32_t st_cuda_count(st_error *why_none) {
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0)
        return count;
    cudaDriverGetVersion(&driver);
    if (driver == 0)
        st_error_set(why_none, "no NVIDIA driver is installed");
    else if (status == cudaErrorInsufficientDriver)
        st_error_set(why_none,
                     "the NVIDIA driver supports CUDA %d.%d, but this build needs %d; update the "
                     "driver or rebuild with an older toolkit",
                     driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    else
        st_error_set(why_none, "the NVIDIA driver offers no GPU: %s", cudaGetErrorString(status));
    return 0;
}

uint64_t st_cuda_least_memory(void) {
    st_error ignored;
    uint64_t least = 0;
    for (int ordinal = static_cast<int>(st_cuda_count(&ignored)) - 1; ordinal >= 0; ordinal--) {
        cudaDeviceProp card;
        if (cudaGetDeviceProperties(&card, ordinal) == cudaSuccess &&
            (least == 0 || card.totalGlobalMem < least))
            least = card.totalGlobalMem;
    }
    return least;
}

st_device *st_cuda_open(st_cuda_options options, st_error *error) {
    static const st_kernels table = st::make_table();
    int count = static_cast<int>(st_cuda_count(error));
    if (count == 0)
        return nullptr;
    if (options.ordinal >= count) {
        st_error_set(error, "there is no cuda:%d; the last GPU here is cuda:%d", options.ordinal,
                     count - 1);
        return nullptr;
    }
    auto *device = new st::Device();
    device->kernels = &table;
    if (st::set_up(device, options, error))
        return device;
    st::close(device);
    return nullptr;
}
