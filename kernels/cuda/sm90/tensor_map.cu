#include "kernels/cuda/sm90/tensor_map.h"

#include <dlfcn.h>

namespace st::sm90 {

static CUtensorMap encode_map(Device *device, const void *base, uint64_t columns,
                              std::initializer_list<Axis> axes, CUtensorMapL2promotion promotion) {
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
    cuuint64_t sizes[5] = {columns}, stride_bytes[4] = {};
    cuuint32_t box[5] = {BOX_COLUMNS}, steps[5] = {1, 1, 1, 1, 1}, rank = 1;
    for (const Axis &axis : axes) {
        stride_bytes[rank - 1] = axis.stride * sizeof(uint16_t);
        sizes[rank] = axis.size;
        box[rank++] = axis.box;
    }
    CUtensorMap map = {};
    CUresult status =
        encode ? encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void *>(base), sizes,
                        stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
               : CUDA_ERROR_NOT_FOUND;
    if (status != CUDA_SUCCESS) {
        st_error error;
        st_error_set(&error, "the driver refused a tensor map of %zu by %zu (error %d)",
                     static_cast<size_t>(sizes[1]), static_cast<size_t>(columns), status);
        fail(device, error);
    }
    return map;
}

CUtensorMap tensor_map(Device *device, const void *base, uint64_t columns,
                       std::initializer_list<Axis> axes) {
    return encode_map(device, base, columns, axes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

CUtensorMap streaming_map(Device *device, const void *base, uint64_t columns, Axis rows) {
    return encode_map(device, base, columns, {rows}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

} // namespace st::sm90
