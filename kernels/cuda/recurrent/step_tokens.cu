/* The recurrent layer for decoding sequences and their drafts, in one kernel.
 *
 * A block takes one value head of one sequence. Its registers hold the matrix, which it reads once,
 * while the kernel before it still runs, and writes once. It then goes through the stored tokens
 * and the new ones, with one barrier each: the sums kᵀS and qᵀS are both taken before the update,
 * and the second is mended with q · k.
 *
 * Any load waits behind a neighbouring block's matrix. So a block loads in three rounds: its
 * sequence, the places of its rows, and then all the rest. On the sm90 tier the copy engine brings
 * the matrix, since L1 is left too small there to have so many loads in flight. */
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/recurrent/head.cuh"
#include "kernels/cuda/sm90/async.cuh"

namespace st {
namespace {

using namespace recurrent;

constexpr int WARPS = 8, THREADS = WARPS * WARP, OWN_ROWS = DIM / WARPS, VECTORS = 3;
constexpr int TOKENS = TENTATIVE + ST_STEPPED_ROWS;

static_assert(ST_STEPPED_ROWS <= WARPS, "each new token's output has a warp");
static_assert(INPUT_ROWS < WARPS, "each of a tail's inputs has a warp, and one more has the rest");

/* Token t is at TENTATIVE + t, and its raw inputs HISTORY further on. */
struct Shared {
    uint2 raw[HISTORY + TOKENS][VECTORS][WARP];
    float4 taps[VECTORS][TAPS][WARP];
    float4 vectors[TOKENS][VECTORS][WARP];
    float4 sums[2][2][WARPS][WARP]; /* [the token's parity][QUERY, KEY] */
    float raw_gates[TOKENS][2];     /* b and a */
    Gates gates[TOKENS];
};

enum Pages { FROM, TO, SNAPSHOT, PAGE_LISTS };

__host__ __device__ inline uint32_t rows_of_a_block(st_recurrent_shape shape) {
    return DIM + st_recurrent_rows(shape) - st_recurrent_matrix_rows(shape);
}

/* The block's part of a state: the rows of its matrix, then those of its key head's tail. */
struct ValueHead {
    const Recurrence &r;
    uint64_t (*offsets)[PAGE_LISTS]; /* of each of those rows, in shared memory */
    uint32_t group, key_head, member;

    __device__ uint64_t find(uint32_t pages, uint32_t row) const {
        return state_offset(r, pages, key_head, row + (row < DIM ? member : group - 1) * DIM);
    }

    template <typename T> __device__ T *row(Pages pages, uint32_t index) const {
        return reinterpret_cast<T *>(static_cast<char *>(r.states.data) + offsets[index][pages]);
    }

    __device__ uint32_t &tail(Pages pages, uint32_t word) const {
        return row<uint32_t>(pages, DIM + word / DIM)[word % DIM];
    }

    /* Among its key head's vectors. */
    __device__ uint32_t own_vector(uint32_t vector) const {
        return vector == VALUE ? VALUE + member : vector;
    }

    /* The first of a lane's two words of a raw vector, in the tail. */
    __device__ uint32_t input_word(uint32_t input, uint32_t vector) const {
        return st_recurrent_inputs_at(r.shape) +
               (input * (VALUE + group) + own_vector(vector)) * VECTOR_WORDS + lane_index() * 2;
    }

    __device__ uint32_t gate_word(uint32_t tentative_row, uint32_t gate) const {
        return st_recurrent_gates_at(r.shape, tentative_row) + gate * group + member;
    }
};

/* A warp's part of one token. The first two lanes have its b and a. */
struct RawToken {
    uint2 vectors[VECTORS];
    float gate;

    __device__ void load_stored(const ValueHead &head, int input) {
#pragma unroll
        for (uint32_t i = 0; i < VECTORS; i++) {
            uint32_t word = head.input_word(input, i);
            vectors[i] = {head.tail(FROM, word), head.tail(FROM, word + 1)};
        }
        if (input >= HISTORY)
            gate =
                __uint_as_float(head.tail(FROM, head.gate_word(input - HISTORY, lane_index() % 2)));
    }

    __device__ void load_new(const ValueHead &head, size_t row) {
        const Recurrence &r = head.r;
#pragma unroll
        for (uint32_t i = 0; i < VECTORS; i++)
            vectors[i] = load_projected(r, row, vector_index(r, head.key_head, head.own_vector(i)));
        gate = r.gates[(2 * row + lane_index() % 2) * r.shape.value_heads + blockIdx.x];
    }

    __device__ void share(Shared &shared, int token) const {
#pragma unroll
        for (uint32_t i = 0; i < VECTORS; i++)
            shared.raw[HISTORY + TENTATIVE + token][i][lane_index()] = vectors[i];
    }

    __device__ void share_gates(Shared &shared, int token, Decay decay) const {
        Gates gates = gates_of(warp_read(gate, 0), warp_read(gate, 1), decay);
        if (lane_index() < 2)
            shared.raw_gates[TENTATIVE + token][lane_index()] = gate;
        if (lane_index() == 0)
            shared.gates[TENTATIVE + token] = gates;
    }
};

/* A warp's rows of the matrix. */
struct Matrix {
    float4 rows[OWN_ROWS];

    static __device__ float4 &in_pool(const ValueHead &head, Pages pages, int row) {
        return head.row<float4>(pages, threadIdx.x / WARP * OWN_ROWS + row)[lane_index()];
    }

    __device__ void load(const ValueHead &head) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = __ldcs(&in_pool(head, FROM, i));
    }

    __device__ void store(const ValueHead &head, Pages pages) const {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            __stcg(&in_pool(head, pages, i), rows[i]);
    }

    /* Calls `use(row, the vector's element for that row)`. */
    template <typename Use> __device__ void along(const float4 *vector, Use use) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i += 4) {
            float4 four = vector[(threadIdx.x / WARP * OWN_ROWS + i) / 4];
            use(rows[i], four.x), use(rows[i + 1], four.y);
            use(rows[i + 2], four.z), use(rows[i + 3], four.w);
        }
    }

    __device__ float4 read_along(const float4 *vector) {
        float4 sum = {};
        along(vector, [&](float4 &row, float weight) { sum = multiply_add(row, weight, sum); });
        return sum;
    }
};

__device__ inline float4 sum_over_warps(const float4 (&sums)[WARPS][WARP]) {
    float4 sum = sums[0][lane_index()];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++)
        sum = sum + sums[warp][lane_index()];
    return sum;
}

template <st_dtype TYPE> __device__ inline void convolve(Shared &shared, int first, int end) {
    for (int i = (TENTATIVE + first) * VECTORS + warp_index(); i < (TENTATIVE + end) * VECTORS;
         i += WARPS) {
        int place = i / VECTORS, vector = i % VECTORS;
        float4 sum = {};
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
            sum = sum + shared.taps[vector][tap][lane_index()] *
                            unpack4<TYPE>(shared.raw[place + tap][vector][lane_index()]);
        shared.vectors[place][vector][lane_index()] = activate_vector(sum, vector);
    }
}

/* The tail of a state whose matrices have taken in `rows` of the new rows. A block writes its own
 * values and gates. What a key head's blocks share is written by the `last` to have read it. */
__device__ void write_tail(const ValueHead &head, Pages pages, const Shared &shared,
                           uint32_t cached, int rows, int tentative, bool last) {
    int input = warp_index(), lane = lane_index();
    if (input < INPUT_ROWS) {
        for (uint32_t i = last ? QUERY : VALUE; i < VECTORS; i++) {
            uint2 raw = input < HISTORY + tentative ? shared.raw[TENTATIVE + rows + input][i][lane]
                                                    : uint2{};
            head.tail(pages, head.input_word(input, i)) = raw.x;
            head.tail(pages, head.input_word(input, i) + 1) = raw.y;
        }
        return;
    }
    if (int row = lane / 2; row < TENTATIVE)
        head.tail(pages, head.gate_word(row, lane % 2)) =
            row < tentative ? __float_as_uint(shared.raw_gates[TENTATIVE + rows + row][lane % 2])
                            : 0;
    if (!last)
        return;
    if (lane == 0)
        head.tail(pages, 0) = cached + rows;
    uint32_t end = head.input_word(INPUT_ROWS, QUERY) - lane * 2;
    for (uint32_t word = end + lane; word < ST_ROUND_UP(end, DIM); word += WARP)
        head.tail(pages, word) = 0;
}

__device__ inline void find_rows(const ValueHead &head, const st_state_sequence &sequence) {
    for (uint32_t row = threadIdx.x; row < rows_of_a_block(head.r.shape); row += THREADS) {
        uint64_t from = head.find(sequence.from, row), to = head.find(sequence.to, row);
        if (sequence.snapshot_rows > 0)
            head.offsets[row][SNAPSHOT] = head.find(sequence.snapshot, row);
        head.offsets[row][FROM] = from;
        head.offsets[row][TO] = to;
    }
}

/* A matrix on its way from the copy engine to the registers. */
struct Staging {
    float4 rows[DIM][WARP];
    sm90::Barrier landed;

    /* For one thread, before the block meets. */
    __device__ void prepare() {
        landed.init(1);
        sm90::publish_barriers();
        landed.arrive_expecting(sizeof rows);
    }

    __device__ void fetch(const ValueHead &head) {
        uint32_t row = threadIdx.x / WARP * OWN_ROWS + lane_index();
        if (lane_index() < OWN_ROWS)
            sm90::load_bytes(rows[row], landed, head.row<float4>(FROM, row), sizeof rows[0]);
    }

    __device__ void take(Matrix &matrix) {
        landed.wait(0);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            matrix.rows[i] = rows[threadIdx.x / WARP * OWN_ROWS + i][lane_index()];
    }
};

template <st_dtype TYPE, bool SM90>
__global__ __launch_bounds__(THREADS, 2) void step_head(const __grid_constant__ Recurrence r) {
    constexpr bool STAGES = SM90 && ARCHITECTURE >= 90;
    __shared__ Shared shared;
    extern __shared__ Staging staging[]; /* if SM90; then come the offsets */
    auto *offsets = reinterpret_cast<uint64_t(*)[PAGE_LISTS]>(staging + SM90);
    start_next_kernel();
    if constexpr (STAGES)
        if (threadIdx.x == 0)
            staging->prepare();
    const int warp = warp_index(), lane = lane_index();
    const uint32_t group = st_recurrent_group(r.shape), value_head = blockIdx.x;
    const ValueHead head = {r, offsets, group, value_head / group, value_head % group};

    const st_state_sequence sequence = r.sequences[blockIdx.y];
    float4 taps[2];
#pragma unroll
    for (uint32_t n = 0, i = warp; n < 2; n++, i = min(i + WARPS, VECTORS * TAPS - 1))
        taps[n] = load_tap(r, vector_index(r, head.key_head, head.own_vector(i / TAPS)), i % TAPS);
    const Decay decay = load_decay(r, value_head);
    const float4 gains = load4(r.layer.norm + lane * 4);
    const int rows = sequence.rows;
    if (rows == 0)
        return;
    find_rows(head, sequence);
#pragma unroll
    for (uint32_t n = 0, i = warp; n < 2 && i < VECTORS * TAPS; n++, i += WARPS)
        shared.taps[i / TAPS][i % TAPS][lane] = taps[n];
    __syncthreads();

    Matrix matrix = {};
    RawToken earlier = {}, own = {};
    uint32_t position = 0;
    if (sequence.cached > 0) {
        position = head.tail(FROM, 0);
        if (warp < HISTORY)
            earlier.load_stored(head, warp);
        if constexpr (STAGES)
            staging->fetch(head);
        else
            matrix.load(head);
    }
    wait_for_earlier_kernels();
    uint2 output_gate = {};
    if (warp < rows) {
        own.load_new(head, sequence.first_row + warp);
        output_gate = load_output_gate(r, sequence.first_row + warp, value_head);
    }
    // The tentative rows that the last step left and that have been kept.
    const int stored = min(sequence.cached - position, uint32_t{TENTATIVE});
    if (warp >= HISTORY && warp < HISTORY + stored) {
        earlier.load_stored(head, warp);
        earlier.share_gates(shared, warp - HISTORY - stored, decay);
    }
    if (warp < HISTORY + stored)
        earlier.share(shared, warp - HISTORY - stored);
    if (warp < rows) {
        own.share(shared, warp);
        own.share_gates(shared, warp, decay);
    }
    __syncthreads();
    uint32_t arrived = UINT32_MAX;
    if (threadIdx.x == 0)
        arrived = atomicInc(r.arrivals + blockIdx.y * r.shape.key_heads + head.key_head, group - 1);
    convolve<TYPE>(shared, -stored, rows);
    __syncthreads();

    if constexpr (STAGES)
        if (sequence.cached > 0)
            staging->take(matrix);
    for (int token = -stored;; token++) {
        if (token == sequence.settled_rows)
            matrix.store(head, TO);
        if (token > 0 && token == sequence.snapshot_rows)
            matrix.store(head, SNAPSHOT);
        if (token == rows)
            break;
        const auto &vectors = shared.vectors[TENTATIVE + token];
        auto &sums = shared.sums[token & 1];
        sums[KEY][warp][lane] = matrix.read_along(vectors[KEY]);
        if (token >= 0)
            sums[QUERY][warp][lane] = matrix.read_along(vectors[QUERY]);
        __syncthreads();
        Gates gates = shared.gates[TENTATIVE + token];
        float kept = exp2f(gates.log_decay);
        float4 added = (vectors[VALUE][lane] - sum_over_warps(sums[KEY]) * kept) * gates.strength;
        if (token == warp)
            store_output<TYPE>(r, sequence.first_row + token, value_head,
                               multiply_add(added, dot(vectors[QUERY][lane], vectors[KEY][lane]),
                                            sum_over_warps(sums[QUERY]) * kept),
                               gains, output_gate);
        matrix.along(vectors[KEY],
                     [&](float4 &row, float key) { row = multiply_add(added, key, row * kept); });
    }
    bool last = __syncthreads_or(arrived == group - 1);
    write_tail(head, TO, shared, sequence.cached, sequence.settled_rows,
               rows - sequence.settled_rows, last);
    if (sequence.snapshot_rows > 0)
        write_tail(head, SNAPSHOT, shared, sequence.cached, sequence.snapshot_rows, 0, last);
}

} // namespace

void step_tokens(Device *device, const Recurrence &r) {
    size_t bytes =
        device->sm90 * sizeof(Staging) + rows_of_a_block(r.shape) * sizeof(uint64_t[PAGE_LISTS]);
    launch(device,
           {"recurrent step_head", dim3(r.shape.value_heads, r.plan.stepped), THREADS, bytes},
           device->sm90 ? ST_KERNEL_FOR(device, step_head, true)
                        : ST_KERNEL_FOR(device, step_head, false),
           r);
}

} // namespace st
