#include "kernels/cuda/drafting.h"

#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/runtime/launch.cuh"

namespace st {
namespace {

constexpr int THREADS = 256;

/* In pieces of 16 bytes. */
struct RowCopy {
    uint4 *to;
    const uint4 *from;
    uint32_t to_stride, from_stride, width;

    __device__ void run(size_t to_row, size_t from_row) const {
        start_next_kernel();
        wait_for_earlier_kernels();
        for (uint32_t i = threadIdx.x; i < width; i += THREADS)
            to[to_row * to_stride + i] = from[from_row * from_stride + i];
    }
};

/* Indices travel as a kernel's parameters, which may take 4 KiB, so that no copy is queued. */
struct RowList {
    static constexpr uint32_t CAPACITY = 500;
    uint32_t to[CAPACITY], from[CAPACITY];
};
static_assert(sizeof(RowCopy) + sizeof(RowList) <= 4096);

__global__ void copy_first_rows(RowCopy copy) {
    copy.run(blockIdx.x, blockIdx.x);
}

__global__ void copy_listed_rows(RowCopy copy, const __grid_constant__ RowList rows) {
    copy.run(rows.to[blockIdx.x], rows.from[blockIdx.x]);
}

void copy_rows(st_step *step, st_rows to, st_rows from, uint32_t count, uint32_t width) {
    ST_ASSERT((to.stride | from.stride | width) % 8 == 0);
    RowCopy copy = {static_cast<uint4 *>(to.data), static_cast<const uint4 *>(from.data),
                    to.stride / 8, from.stride / 8, width / 8};
    if (!to.indices && !from.indices) {
        if (count > 0)
            launch(step->device, {"copy_first_rows", count, THREADS}, copy_first_rows, copy);
        return;
    }
    RowList rows = {};
    for (uint32_t first = 0; first < count; first += RowList::CAPACITY) {
        uint32_t listed = ST_MIN(count - first, RowList::CAPACITY);
        for (uint32_t i = 0; i < listed; i++) {
            rows.to[i] = to.indices ? to.indices[first + i] : first + i;
            rows.from[i] = from.indices ? from.indices[first + i] : first + i;
        }
        launch(step->device, {"copy_listed_rows", listed, THREADS}, copy_listed_rows, copy, rows);
    }
}

/* The places never change, so they are read before the wait. */
__global__ void spread_row(float *out, uint32_t vocabulary, const float *in, const int32_t *places,
                           uint32_t width) {
    size_t row = blockIdx.y;
    uint32_t token = blockIdx.x * THREADS + threadIdx.x;
    int32_t place = token < vocabulary ? places[token] : -1;
    start_next_kernel();
    wait_for_earlier_kernels();
    if (token < vocabulary)
        out[row * vocabulary + token] = place < 0 ? 0 : in[row * width + place];
}

void spread_logits(st_step *step, float *out, uint32_t vocabulary, const float *in,
                   const int32_t *places, uint32_t width, uint32_t rows) {
    if (rows > 0)
        launch(step->device, {"spread_row", dim3(ST_CEIL_DIV(vocabulary, THREADS), rows), THREADS},
               spread_row, out, vocabulary, in, places, width);
}

struct DraftList {
    static constexpr uint32_t CAPACITY = 256;
    const int32_t *drawn[CAPACITY];
    uint32_t rows[CAPACITY];
};

__global__ void place_listed_drafts(Row *rows, uint32_t vocabulary,
                                    const __grid_constant__ DraftList drafts) {
    wait_for_earlier_kernels();
    rows[drafts.rows[threadIdx.x]].token = st_draft_token(*drafts.drawn[threadIdx.x], vocabulary);
}

st_matrix *view_without_norm(st_device *, const st_matrix *matrix) {
    ST_ASSERT(!matrix->normed || matrix->gain); // A folded gain could not be left out.
    auto *view = new st_matrix(*matrix);
    view->normed = view->centered = false;
    view->gain = view->norm_bias = nullptr;
    view->gain_scale = 1;
    return view;
}

void view_free(st_device *, st_matrix *view) {
    delete view;
}

} // namespace

void place_drafts(st_step *step, const st_batch_sequence *sequences, uint32_t count) {
    DraftList list = {};
    uint32_t listed = 0;
    auto send = [&] {
        launch(step->device, {"place_listed_drafts", 1, listed}, place_listed_drafts,
               const_cast<Row *>(step->batch.rows), step->spec.vocabulary, list);
        step->device->next_starts_late = true; // Kernels read the batch before their wait.
        listed = 0;
    };
    for (uint32_t i = 0, first_row = 0; i < count; first_row += sequences[i++].rows) {
        st_pending_drafts drafts = sequences[i].drafts;
        for (uint32_t row = 1; drafts.tokens && row < sequences[i].rows; row++) {
            list.drawn[listed] = drafts.tokens + (row - 1) * drafts.stride;
            list.rows[listed++] = first_row + row;
            if (listed == DraftList::CAPACITY)
                send();
        }
    }
    if (listed > 0)
        send();
}

const st_drafting_calls DRAFTING = {copy_rows, spread_logits, view_without_norm, view_free};

} // namespace st
