#include "engine/build_info.h"

#include "base/version.h"
#include "kernels/build_info.h"

void st_build_info_write(st_buf *out) {
    st_cuda_build cuda = st_cuda_build_info();
    st_buf_puts(out, "{\"version\":\"" ST_VERSION "\",\"cuda\":");
    if (cuda.toolkit)
        st_buf_printf(out, "\"%d.%d\"", cuda.toolkit / 1000, cuda.toolkit % 1000 / 10);
    else
        st_buf_puts(out, "null");
    st_buf_puts(out, ",\"cuda_architectures\":[");
    for (size_t i = 0; i < cuda.architecture_count; i++)
        st_buf_printf(out, "%s%d", i ? "," : "", cuda.architectures[i] / 10);
    st_buf_puts(out, "]}\n");
}
