/* All that comes before the matrices, for decoding sequences and their drafts: the convolution, the
 * gates, and the state's new tail. It is a kernel of its own because its time is all latency, which
 * many small blocks hide, and only two blocks with a matrix fit a multiprocessor.
 *
 * A block takes one key head of one sequence. Each vector has a warp, and one more has the gates.
 */
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/recurrent/head.cuh"

namespace st {
namespace {

using namespace recurrent;

constexpr int MOST_THREADS = (VALUE + ST_RECURRENT_MOST_GROUP + 1) * WARP;
constexpr int BLOCKS = ARCHITECTURE == 75 ? 1 : 2; /* Turing has no room for two. */

/* A copy of a tail in shared memory. The new tokens' inputs follow the stored ones. */
struct Tail {
    st_recurrent_shape shape;
    uint32_t group, row_words, inputs_at, first_row, rows; /* the last two count a state's rows */

    __host__ __device__ explicit Tail(st_recurrent_shape of)
        : shape(of), group(st_recurrent_group(of)), row_words((VALUE + group) * VECTOR_WORDS),
          inputs_at(st_recurrent_inputs_at(of)), first_row(group * DIM),
          rows(ST_CEIL_DIV(input_word(INPUT_ROWS), DIM)) {
    }

    __host__ __device__ uint32_t input_word(uint32_t input) const {
        return inputs_at + input * row_words;
    }

    /* The raw gates of the stored tokens and the new ones come last. */
    __host__ __device__ uint32_t gate_word(uint32_t token) const {
        return input_word(HISTORY + ST_STEP_TOKENS) + token * 2 * group;
    }
};

struct Block {
    const Recurrence &r;
    const Tail &tail;
    const st_state_sequence sequence;
    uint32_t *words;
    int stored; /* the tentative rows that earlier steps left and that have been kept */

    __device__ uint4 *in_pool(uint32_t pages, uint32_t row) const {
        return reinterpret_cast<uint4 *>(state_row(r, pages, blockIdx.x, tail.first_row + row)) +
               lane_index();
    }

    __device__ void read_tail() {
        for (uint32_t row = warp_index(); row < tail.rows; row += blockDim.x / WARP)
            copy_async(shared_address(words + row * DIM + lane_index() * 4),
                       in_pool(sequence.from, row), sequence.cached > 0);
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
        stored = min(sequence.cached - words[0], uint32_t{TENTATIVE});
    }

    template <st_dtype TYPE>
    __device__ void convolve(uint32_t vector, const float4 (&taps)[TAPS]) const {
        const uint32_t index = vector_index(r, blockIdx.x, vector);
        auto input = [&](int token) {
            return words + tail.input_word(HISTORY + stored + token) + vector * VECTOR_WORDS +
                   lane_index() * 2;
        };
        auto value = [&](int token) { return unpack4<TYPE>({input(token)[0], input(token)[1]}); };
        uint2 raw[ST_STEPPED_ROWS];
#pragma unroll
        for (uint32_t i = 0; i < ST_STEPPED_ROWS && i < sequence.rows; i++)
            raw[i] = load_projected(r, sequence.first_row + i, index);
#pragma unroll
        for (uint32_t i = 0; i < ST_STEPPED_ROWS && i < sequence.rows; i++)
            input(i)[0] = raw[i].x, input(i)[1] = raw[i].y;
        int token = vector == QUERY ? 0 : -stored;
        float4 window[TAPS];
#pragma unroll
        for (int tap = 1; tap < TAPS; tap++)
            window[tap] = value(token - TAPS + tap);
#pragma unroll 1
        for (; token < static_cast<int>(sequence.rows); token++) {
            float4 sum = {};
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                window[tap] = tap < HISTORY ? window[tap + 1] : value(token);
                sum = sum + taps[tap] * window[tap];
            }
            *step_vector(r, blockIdx.y, index, token) = activate_vector(sum, vector);
        }
    }

    /* Moving the matrices takes a step's time. So they *lag* while the tail has room for the new
     * tokens, which later steps apply again. Heads and layers take turns to be written, so that all
     * steps take the same time. */
    __device__ bool lags() const {
        return sequence.cached > 0 && sequence.from == sequence.to && sequence.snapshot_rows == 0 &&
               stored + sequence.rows <= TENTATIVE &&
               (sequence.cached + blockIdx.x + r.place) % (TENTATIVE + 1) != 0;
    }

    /* A lane keeps to one member of the group. */
    __device__ void plan_head(uint32_t member, Decay decay) const {
        const uint32_t group = tail.group, value_head = blockIdx.x * group + member;
        const int first = lane_index() / group, at_once = WARP / group;
        HeadStep *plan = head_step(r, blockIdx.y, value_head);
        if (first == 0)
            plan->stored = stored, plan->lags = lags();
        for (int i = first; first < at_once && i < stored + static_cast<int>(sequence.rows);
             i += at_once) {
            uint32_t raw[2];
#pragma unroll
            for (uint32_t gate = 0; gate < 2; gate++) {
                size_t list = size_t{2} * (sequence.first_row + i - stored) + gate;
                raw[gate] = i < stored
                                ? words[st_recurrent_gates_at(r.shape, i) + gate * group + member]
                                : __float_as_uint(r.gates[list * r.shape.value_heads + value_head]);
            }
            words[tail.gate_word(i) + member] = raw[0];
            words[tail.gate_word(i) + group + member] = raw[1];
            plan->gates[TENTATIVE - stored + i] =
                gates_of(__uint_as_float(raw[0]), __uint_as_float(raw[1]), decay);
        }
    }

    /* The tail of a state whose matrices have taken in the tokens before `taken`. Its first `kept`
     * inputs are already in place. */
    __device__ void write_tail(uint32_t pages, int taken, uint32_t tentative, uint32_t kept) const {
        const uint32_t *gates = words + tail.gate_word(stored + taken) - 1;
        const uint32_t *inputs = words + (stored + taken) * tail.row_words;
        const uint32_t gates_end = 1 + tentative * 2 * tail.group,
                       inputs_end = tail.input_word(HISTORY + tentative);
        auto word = [&](uint32_t at) {
            return at >= tail.inputs_at ? (at < inputs_end ? inputs[at] : 0)
                   : at > 0             ? (at < gates_end ? gates[at] : 0)
                                        : sequence.cached + taken;
        };
#pragma unroll 1
        for (uint32_t row = warp_index(); row < tail.rows; row += blockDim.x / WARP) {
            uint32_t at = row * DIM + lane_index() * 4;
            if (row * DIM < tail.inputs_at || (row + 1) * DIM > tail.input_word(kept))
                *in_pool(pages, row) = {word(at), word(at + 1), word(at + 2), word(at + 3)};
        }
    }
};

/* It reads the tail while the kernel before it still runs. */
template <st_dtype TYPE>
__global__ __launch_bounds__(MOST_THREADS,
                             BLOCKS) void prepare_step(const __grid_constant__ Recurrence r,
                                                       const __grid_constant__ Tail tail) {
    extern __shared__ __align__(16) uint32_t words[];
    start_next_kernel();
    Block block = {r, tail, r.sequences[blockIdx.y], words, 0};
    const uint32_t vector = warp_index(), member = lane_index() % tail.group;
    const bool has_vector = vector < VALUE + tail.group;
    float4 taps[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
        taps[tap] = load_tap(r, vector_index(r, blockIdx.x, has_vector ? vector : 0), tap);
    const Decay decay = load_decay(r, blockIdx.x * tail.group + member);
    const st_state_sequence &sequence = block.sequence;
    if (sequence.rows == 0)
        return;
    block.read_tail();
    wait_for_earlier_kernels();
    if (has_vector)
        block.convolve<TYPE>(vector, taps);
    else
        block.plan_head(member, decay);
    __syncthreads();
    const bool lags = block.lags();
    const int taken = lags ? -block.stored : sequence.settled_rows;
    block.write_tail(sequence.to, taken, sequence.rows - taken, lags ? HISTORY + block.stored : 0);
    if (sequence.snapshot_rows > 0)
        block.write_tail(sequence.snapshot, sequence.snapshot_rows, 0, 0);
}

} // namespace

void prepare_steps(Device *device, const Recurrence &r) {
    Tail tail(r.shape);
    launch(device,
           {"recurrent prepare_step", dim3(r.shape.key_heads, r.plan.stepped),
            (VALUE + tail.group + 1) * WARP, tail.gate_word(ST_STEP_TOKENS) * sizeof(uint32_t)},
           ST_KERNEL_FOR(device, prepare_step), r, tail);
}

} // namespace st
