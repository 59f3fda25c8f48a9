/* A group is an NCCL communicator whose kernels run on the step's stream, and so in its graphs.
 *
 * Unlike a link's it is a blocking one. A call has then queued its kernel when it returns, as
 * stream order and capture need, and nothing is lost: a group is not aborted to be opened again. */
#include "kernels/cuda/comm/group.h"

#include <vector>

#include "kernels/cuda/comm/nccl_calls.h"

struct st_group {
    st::Device *device;
    st_nccl_gate *gate;
    st_communicator *communicator;
    uint32_t size, member;
};

namespace st {
namespace {

constexpr size_t REHEARSAL_BYTES = 32 << 20;

// Makes one call into NCCL, which queues its kernel on the step's stream.
template <typename Call> void queue(st_group *group, void *data, uint64_t bytes, Call call) {
    Device *device = group->device;
    st_error error;
    if (!device->failed &&
        !call(InsideNccl(group->gate), st_nccl_buffer{data, bytes, device->stream}, &error))
        fail(device, error);
    device->next_starts_late = true;
}

void group_sum(st_group *group, void *x, uint64_t count) {
    queue(group, x, count * sizeof(uint16_t),
          [&](const InsideNccl &nccl, st_nccl_buffer buffer, st_error *error) {
              return nccl->sum(group->communicator, buffer, group->device->dtype, error);
          });
}

void group_share(st_group *group, void *x, uint64_t count) {
    queue(group, x, count * sizeof(uint16_t),
          [&](const InsideNccl &nccl, st_nccl_buffer buffer, st_error *error) {
              return nccl->share(group->communicator, buffer, error);
          });
}

// Member 0 receives, and the others send.
void pass(st_group *group, float *part, size_t count, uint32_t peer) {
    queue(group, part, count * sizeof(float),
          [&](const InsideNccl &nccl, st_nccl_buffer buffer, st_error *error) {
              return nccl->pass(group->communicator, buffer, group->member > 0, peer, error);
          });
}

void group_gather(st_group *group, float *whole, float *part, uint32_t rows,
                  const uint32_t *widths) {
    Device *device = group->device;
    if (group->member > 0) {
        pass(group, part, size_t{rows} * widths[group->member], 0);
        return;
    }
    size_t total = 0;
    for (uint32_t other = 0; other < group->size; other++)
        total += widths[other];
    for (uint32_t other = 0; other < group->size && !device->failed; other++) {
        size_t width = widths[other];
        if (other > 0)
            pass(group, part, rows * width, other);
        check(device,
              cudaMemcpy2DAsync(whole, total * sizeof(float), part, width * sizeof(float),
                                width * sizeof(float), rows, cudaMemcpyDeviceToDevice,
                                device->stream),
              "gathering logits");
        whole += width;
    }
}

bool agree_on_id(st_nccl_gate *gate, const st_group_options &options, st_nccl_id *id,
                 st_error *error) {
    bool first = options.member == 0;
    if (first && !InsideNccl(gate)->make_id(id, error))
        return false;
    for (uint32_t i = 0; i < (first ? options.size - 1 : 1); i++)
        if (!st_link_pass_bytes({options.sockets[i], first, options.timeout_s}, id, sizeof *id,
                                error))
            return false;
    return true;
}

// NCCL connects ranks, allocates and loads code when a call first needs them, and picks its
// algorithm by size. So each call is made at several sizes, before memory is measured or a graph is
// recorded.
bool rehearse(st_group *group, st_error *error) {
    Device *device = group->device;
    auto *memory = static_cast<float *>(device_alloc(device, REHEARSAL_BYTES, error));
    if (!memory)
        return false;
    check(device, cudaMemsetAsync(memory, 0, REHEARSAL_BYTES, device->stream), "clearing memory");
    for (size_t bytes = REHEARSAL_BYTES; bytes >= 1024; bytes /= 32) {
        group_sum(group, memory, bytes / sizeof(uint16_t));
        group_share(group, memory, bytes / sizeof(uint16_t));
    }
    size_t floats = REHEARSAL_BYTES / sizeof(float);
    for (size_t width : {size_t{8}, floats / (group->size + 1)}) {
        std::vector<uint32_t> widths(group->size, width);
        group_gather(group, memory + width, memory, 1, widths.data());
    }
    bool finished = device->kernels->finish(device, error);
    device->kernels->free(device, memory);
    return finished;
}

// Aborting, unlike destroying, does not wait for the other members.
void group_close(st_group *group) {
    check(group->device, cudaStreamSynchronize(group->device->stream), "a queued operation");
    if (group->communicator)
        InsideNccl(group->gate)->abort(group->communicator);
    delete group;
}

st_group *group_open(st_device *device, st_group_options options, st_error *error) {
    st_nccl_gate *gate = nccl_gate(error);
    if (!gate)
        return nullptr;
    auto *group = new st_group{cuda_device(device), gate, nullptr, options.size, options.member};
    st_nccl_membership membership = {{}, options.size, options.member, false};
    bool opened = agree_on_id(gate, options, &membership.id, error) &&
                  InsideNccl(gate)->open(&group->communicator, membership, error);
    if (opened && rehearse(group, error))
        return group;
    group_close(group);
    return nullptr;
}

} // namespace

const st_group_calls NCCL_GROUP = {group_open, group_close, group_sum, group_share, group_gather};

} // namespace st
