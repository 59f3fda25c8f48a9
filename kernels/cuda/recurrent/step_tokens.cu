/* Takes the matrices of decoding sequences through the tokens that prepare_steps has left.
 *
 * A block takes one value head of one sequence. Its registers hold the matrix, and a token costs
 * one barrier: the sums kᵀS and qᵀS are both taken before the update, and the second is mended with
 * q · k. On the sm90 tier the copy engine brings the matrix while earlier kernels still run. */
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/recurrent/head.cuh"
#include "kernels/cuda/sm90/async.cuh"

namespace st {
namespace {

using namespace recurrent;

constexpr int WARPS = ST_STEP_TOKENS, THREADS = WARPS * WARP, OWN_ROWS = DIM / WARPS, VECTORS = 3;

/* Token t is at TENTATIVE + t, and the warp of that number loads it and writes its output. */
struct Shared {
    float4 vectors[ST_STEP_TOKENS][VECTORS][WARP];
    float4 sums[2][2][WARPS][WARP]; /* [the token's parity][QUERY, KEY] */
    Gates gates[ST_STEP_TOKENS];
};

/* Each of a warp's first lanes finds one of its rows of a matrix. */
struct LaneRow {
    uint32_t key_head;
    uint32_t page, in_page; /* the first is a place in a list of pages */

    __device__ explicit LaneRow(const Recurrence &r) {
        uint32_t group = st_recurrent_group(r.shape);
        uint32_t row =
            blockIdx.x % group * DIM + threadIdx.x / WARP * OWN_ROWS + lane_index() % OWN_ROWS;
        key_head = blockIdx.x / group;
        page = row / r.states.block_tokens;
        in_page = row % r.states.block_tokens;
    }

    __device__ uint32_t look_up(const Recurrence &r, uint32_t pages) const {
        return reinterpret_cast<const uint32_t *>(r.sequences)[pages + page];
    }

    __device__ char *in(const Recurrence &r, uint32_t block) const {
        return static_cast<char *>(r.states.data) +
               st_kv_pair_offset(&r.states, block, r.place, key_head) +
               in_page * sizeof(float[DIM]);
    }
};

/* A warp's rows of the matrix. */
struct Matrix {
    float4 rows[OWN_ROWS];

    static __device__ float4 *in_pool(char *lanes_row, int row) {
        return reinterpret_cast<float4 *>(warp_read(reinterpret_cast<uint64_t>(lanes_row), row)) +
               lane_index();
    }

    __device__ void load(char *lanes_row) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = __ldcs(in_pool(lanes_row, i));
    }

    __device__ void store(char *lanes_row) const {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            __stcg(in_pool(lanes_row, i), rows[i]);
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

/* A warp's rows of a matrix, on their way from the copy engine to the registers. */
struct Staging {
    float4 rows[OWN_ROWS][WARP];
    sm90::Barrier landed;

    /* The rows that lie in one page are one copy. */
    __device__ void fetch(const Recurrence &r, const LaneRow &row, uint32_t block) {
        const uint32_t lane = lane_index();
        if (lane == 0) {
            landed.init(1);
            sm90::publish_barriers();
            landed.arrive_expecting(sizeof rows);
        }
        __syncwarp();
        if (lane < OWN_ROWS && (lane == 0 || row.in_page == 0))
            sm90::load_bytes_once(rows[lane], landed, row.in(r, block),
                                  min(r.states.block_tokens - row.in_page, OWN_ROWS - lane) *
                                      sizeof rows[0]);
    }

    __device__ void take(Matrix &matrix) {
        landed.wait(0);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            matrix.rows[i] = rows[i][lane_index()];
    }
};

__device__ inline float4 sum_over_warps(const float4 (&sums)[WARPS][WARP]) {
    float4 sum = sums[0][lane_index()];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++)
        sum = sum + sums[warp][lane_index()];
    return sum;
}

struct Head {
    const Recurrence &r;
    const LaneRow &row;
    const st_state_sequence sequence;
    const uint32_t to_block; /* the page of the lane's row */
    int stored = 0;
    bool lags = false;
    uint2 output_gate = {};

    /* A new token's loads do not wait for the plan. */
    __device__ void load_tokens(Shared &shared) {
        const int warp = warp_index(), token = warp - TENTATIVE;
        const HeadStep *plan = head_step(r, blockIdx.y, blockIdx.x);
        auto load = [&](uint32_t vector, uint32_t place) {
            copy_async(shared_address(&shared.vectors[warp][vector][lane_index()]),
                       step_vector(r, blockIdx.y, place, token), true);
        };
        auto load_key_and_value = [&] {
            load(KEY, KEY * r.shape.key_heads + row.key_head);
            load(VALUE, VALUE * r.shape.key_heads + blockIdx.x);
        };
        stored = __ldcg(&plan->stored);
        lags = __ldcg(&plan->lags);
        float2 gates = __ldcg(reinterpret_cast<const float2 *>(plan->gates + warp));
        if (token >= 0 && token < static_cast<int>(sequence.rows)) {
            load(QUERY, row.key_head);
            load_key_and_value();
            output_gate = load_output_gate(r, sequence.first_row + token, blockIdx.x);
        }
        if (token < 0 && token >= -stored)
            load_key_and_value();
        commit_copies();
        shared.gates[warp] = {gates.x, gates.y};
    }

    template <st_dtype TYPE>
    __device__ void run_tokens(Matrix &matrix, float4 gains, Shared &shared) const {
        const int warp = warp_index(), lane = lane_index(), rows = sequence.rows;
#pragma unroll 1
        for (int token = -stored;; token++) {
            if (token == sequence.settled_rows && !lags)
                matrix.store(row.in(r, to_block));
            if (token > 0 && token == sequence.snapshot_rows)
                matrix.store(row.in(r, row.look_up(r, sequence.snapshot)));
            if (token == rows)
                return;
            const auto &vectors = shared.vectors[TENTATIVE + token];
            auto &sums = shared.sums[token & 1];
            sums[KEY][warp][lane] = matrix.read_along(vectors[KEY]);
            if (token >= 0)
                sums[QUERY][warp][lane] = matrix.read_along(vectors[QUERY]);
            __syncthreads();
            Gates gates = shared.gates[TENTATIVE + token];
            float kept = exp2f(gates.log_decay);
            float4 added =
                (vectors[VALUE][lane] - sum_over_warps(sums[KEY]) * kept) * gates.strength;
            if (token >= 0 && TENTATIVE + token == warp)
                store_output<TYPE>(r, sequence.first_row + token, blockIdx.x,
                                   multiply_add(added,
                                                dot(vectors[QUERY][lane], vectors[KEY][lane]),
                                                sum_over_warps(sums[QUERY]) * kept),
                                   gains, output_gate);
            if (lags && token + 1 == rows)
                return;
            matrix.along(vectors[KEY], [&](float4 &part, float key) {
                part = multiply_add(added, key, part * kept);
            });
        }
    }
};

template <st_dtype TYPE, bool SM90>
__global__ __launch_bounds__(THREADS, 2) void step_head(const __grid_constant__ Recurrence r) {
    constexpr bool STAGES = SM90 && ARCHITECTURE >= 90;
    __shared__ Shared shared;
    extern __shared__ Staging stagings[]; /* each warp's, if SM90 */
    start_next_kernel();
    const st_state_sequence sequence = r.sequences[blockIdx.y];
    const float4 gains = load4(r.layer.norm + lane_index() * 4);
    const LaneRow row(r);
    if (sequence.rows == 0)
        return;
    Head head = {r, row, sequence, row.look_up(r, sequence.to)};
    Matrix matrix = {};
    if (sequence.cached > 0) {
        if constexpr (STAGES)
            stagings[warp_index()].fetch(r, row, row.look_up(r, sequence.from));
        else
            matrix.load(row.in(r, row.look_up(r, sequence.from)));
    }
    wait_for_earlier_kernels();
    head.load_tokens(shared);
    if constexpr (STAGES)
        if (sequence.cached > 0)
            stagings[warp_index()].take(matrix);
    wait_for_copies<0>();
    __syncthreads();
    head.run_tokens<TYPE>(matrix, gains, shared);
}

} // namespace

void step_tokens(Device *device, const Recurrence &r) {
    launch(device,
           {"recurrent step_head", dim3(r.shape.value_heads, r.plan.stepped), THREADS,
            device->sm90 * sizeof(Staging[WARPS])},
           device->sm90 ? ST_KERNEL_FOR(device, step_head, true)
                        : ST_KERNEL_FOR(device, step_head, false),
           r);
}

} // namespace st
