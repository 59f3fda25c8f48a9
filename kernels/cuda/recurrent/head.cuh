/* What the recurrent kernels share: finding one key head's inputs and state, and the arithmetic on
 * either side of the delta rule. A warp holds a vector, four dimensions to a lane. */
#pragma once

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/recurrent/recurrent.h"
#include "kernels/cuda/runtime/launch.cuh"

namespace st::recurrent {

constexpr int DIM = ST_RECURRENT_DIM, TAPS = ST_RECURRENT_TAPS, HISTORY = TAPS - 1;
constexpr int TENTATIVE = ST_MOST_TENTATIVE_ROWS, VECTOR_WORDS = DIM / 2;
constexpr int INPUT_ROWS = HISTORY + TENTATIVE; /* in a tail */

/* A key head's vectors are its query, its key, and a value for each *member* of its group. */
constexpr uint32_t QUERY = 0, KEY = 1, VALUE = 2;

static_assert(DIM == 4 * WARP);

__device__ inline float dot(float4 a, float4 b) {
    return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
}

__device__ inline float4 multiply_add(float4 a, float b, float4 c) {
    return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}

__device__ inline float4 silu(float4 v) {
    return v * float4{sigmoid(v.x), sigmoid(v.y), sigmoid(v.z), sigmoid(v.w)};
}

/* Where a vector is among all of a row's, in the order of a projected row. */
__device__ inline uint32_t vector_index(const Recurrence &r, uint32_t key_head, uint32_t vector) {
    return vector < VALUE ? vector * r.shape.key_heads + key_head
                          : VALUE * r.shape.key_heads + key_head * st_recurrent_group(r.shape) +
                                vector - VALUE;
}

__device__ inline uint32_t convolved_vectors(const Recurrence &r) {
    return VALUE * r.shape.key_heads + r.shape.value_heads;
}

__device__ inline float4 load_tap(const Recurrence &r, uint32_t index, int tap) {
    return load4(r.layer.convolution + (tap * convolved_vectors(r) + index) * DIM +
                 lane_index() * 4);
}

/* A token's query, key or value, from the sum over the convolution's taps. */
__device__ inline float4 activate_vector(float4 sum, uint32_t vector) {
    float4 v = silu(sum);
    if (vector >= VALUE)
        return v;
    float length_squared = dot(v, v) + ST_RECURRENT_L2_EPSILON;
    return v * rsqrtf(vector == QUERY ? length_squared * DIM : length_squared);
}

/* A lane's part of the raw vector at `index` in a projected row. */
__device__ inline uint2 load_projected(const Recurrence &r, size_t row, uint32_t index) {
    return *reinterpret_cast<const uint2 *>(
        r.projected + row * st_recurrent_projected_width(r.shape) + index * DIM + lane_index() * 4);
}

__device__ inline uint2 load_output_gate(const Recurrence &r, size_t row, uint32_t value_head) {
    return load_projected(r, row, convolved_vectors(r) + value_head);
}

__device__ inline uint16_t *output(const Recurrence &r, size_t row, uint32_t value_head) {
    return r.out + (row * r.shape.value_heads + value_head) * DIM;
}

/* `read` is qᵀS. */
template <st_dtype TYPE>
__device__ inline void store_output(const Recurrence &r, size_t row, uint32_t value_head,
                                    float4 read, float4 gains, uint2 gate) {
    float factor = norm_factor(dot(read, read), DIM, r.layer.norm_epsilon);
    store4<TYPE>(output(r, row, value_head) + lane_index() * 4,
                 read * factor * gains * silu(unpack4<TYPE>(gate)));
}

/* In bytes from the pool's start. `pages` is one of a sequence's lists. */
__device__ inline uint64_t state_offset(const Recurrence &r, uint32_t pages, uint32_t key_head,
                                        uint32_t row) {
    const uint32_t *list = reinterpret_cast<const uint32_t *>(r.sequences) + pages;
    return st_recurrent_row_offset(&r.states, list, r.place, key_head, row);
}

__device__ inline float *state_row(const Recurrence &r, uint32_t pages, uint32_t key_head,
                                   uint32_t row) {
    return reinterpret_cast<float *>(static_cast<char *>(r.states.data) +
                                     state_offset(r, pages, key_head, row));
}

/* What turns a value head's a into its decay. */
struct Decay {
    float time_bias, rate;
};

__device__ inline Decay load_decay(const Recurrence &r, uint32_t value_head) {
    return {r.layer.time_biases[value_head], r.layer.rates[value_head]};
}

__device__ inline Gates gates_of(float b, float a, Decay of_head) {
    constexpr float MOST_DECAY = 150; /* which leaves nothing, but keeps differences finite */
    a += of_head.time_bias;
    float decay = of_head.rate * (a > 20 ? a : log1pf(expf(a)));
    return {sigmoid(b), decay > MOST_DECAY ? -MOST_DECAY : -decay};
}

/* One key head of one sequence. Tokens are counted as in kernels/tiling/states.h.
 *
 * Finding a word of a tail takes a division and a load from the list of pages. A branch or a store
 * between two of those would make the second wait for the first, so the words are found together.
 */
struct KeyHead {
    const Recurrence &r;
    const st_state_sequence sequence;
    uint32_t head, group;
    int stored; /* the tentative rows that the last step left and that have been kept */

    __device__ KeyHead(const Recurrence &of, const st_state_sequence &owner, uint32_t key_head)
        : r(of), sequence(owner), head(key_head), group(st_recurrent_group(r.shape)), stored(0) {
        if (sequence.cached > 0)
            stored = min(sequence.cached - *tail(sequence.from, 0), uint32_t{TENTATIVE});
    }

    /* A lane's part of a raw vector. `token` is less than the sequence's rows. */
    __device__ uint2 raw_vector(int token, uint32_t vector) const {
        uint32_t word = vector * VECTOR_WORDS + lane_index() * 2;
        if (token >= 0)
            return *reinterpret_cast<const uint2 *>(projected(token, word));
        return {earlier_word(token, word), earlier_word(token, word + 1)};
    }

    /* For a token from `-stored` on. */
    __device__ Gates gates(int token, uint32_t member) const {
        return gates_of(raw_gate(token, member), raw_gate(token, group + member),
                        load_decay(r, head * group + member));
    }

    /* For a whole block, once no thread of any block has yet to read the tail that came before. A
     * thread moves its own channels through all the tokens, so the tail may stay in its pages. */
    __device__ void write_tails() const {
        int tentative = sequence.rows - sequence.settled_rows;
        for (uint32_t word = threadIdx.x; word < row_words(); word += blockDim.x) {
            uint32_t kept[INPUT_ROWS], saved[INPUT_ROWS];
            if (sequence.snapshot_rows > 0)
                read_inputs(saved, word, sequence.snapshot_rows, 0);
            read_inputs(kept, word, sequence.settled_rows, tentative);
            write_inputs(sequence.to, word, kept);
            if (sequence.snapshot_rows > 0)
                write_inputs(sequence.snapshot, word, saved);
        }
        write_tail_ends(sequence.to, sequence.settled_rows, tentative);
        if (sequence.snapshot_rows > 0)
            write_tail_ends(sequence.snapshot, sequence.snapshot_rows, 0);
    }

  private:
    __device__ uint32_t *tail(uint32_t pages, uint32_t word) const {
        return reinterpret_cast<uint32_t *>(state_row(r, pages, head, group * DIM + word / DIM)) +
               word % DIM;
    }

    __device__ uint32_t row_words() const {
        return (VALUE + group) * VECTOR_WORDS;
    }

    __device__ uint32_t input_word(uint32_t row, uint32_t word) const {
        return st_recurrent_inputs_at(r.shape) + row * row_words() + word;
    }

    __device__ const uint32_t *projected(int token, uint32_t word) const {
        size_t row = sequence.first_row + token;
        return reinterpret_cast<const uint32_t *>(r.projected +
                                                  row * st_recurrent_projected_width(r.shape)) +
               vector_index(r, head, word / VECTOR_WORDS) * VECTOR_WORDS + word % VECTOR_WORDS;
    }

    /* With nothing cached, `from` lists the pages of `to`, so the load is safe. */
    __device__ uint32_t earlier_word(int token, uint32_t word) const {
        int row = HISTORY + stored + token;
        uint32_t value = *tail(sequence.from, input_word(max(row, 0), word));
        return sequence.cached > 0 && row >= 0 ? value : 0;
    }

    /* One word of each input that a tail keeps, if its matrices have taken in `rows` rows. */
    __device__ void read_inputs(uint32_t (&inputs)[INPUT_ROWS], uint32_t word, int rows,
                                int tentative) const {
#pragma unroll
        for (int i = 0; i < INPUT_ROWS; i++) {
            int token = rows - HISTORY + i, last = sequence.rows - 1;
            uint32_t own = *projected(min(max(token, 0), last), word);
            if (i < HISTORY) {
                uint32_t earlier = earlier_word(min(token, -1), word);
                inputs[i] = token < 0 ? earlier : own;
            } else {
                inputs[i] = i < HISTORY + tentative ? own : 0;
            }
        }
    }

    __device__ void write_inputs(uint32_t pages, uint32_t word,
                                 const uint32_t (&inputs)[INPUT_ROWS]) const {
        uint32_t *places[INPUT_ROWS];
#pragma unroll
        for (int i = 0; i < INPUT_ROWS; i++)
            places[i] = tail(pages, input_word(i, word));
#pragma unroll
        for (int i = 0; i < INPUT_ROWS; i++)
            *places[i] = inputs[i];
    }

    /* `index` counts each member's b, then each one's a. */
    __device__ float new_gate(int token, uint32_t index) const {
        size_t list = size_t{2} * (sequence.first_row + token) + (index >= group);
        return r.gates[list * r.shape.value_heads + head * group +
                       (index >= group ? index - group : index)];
    }

    __device__ float raw_gate(int token, uint32_t index) const {
        if (token >= 0)
            return new_gate(token, index);
        return __uint_as_float(
            *tail(sequence.from, st_recurrent_gates_at(r.shape, stored + token) + index));
    }

    /* What lies before the inputs, and after them. The last threads have the fewest inputs to move,
     * so they take these words first. */
    __device__ void write_tail_ends(uint32_t pages, int rows, uint32_t tentative) const {
        uint32_t before = input_word(0, 0), end = input_word(INPUT_ROWS, 0);
        uint32_t count = before + ST_ROUND_UP(end, DIM) - end;
#pragma unroll 1
        for (uint32_t i = blockDim.x - 1 - threadIdx.x; i < count; i += blockDim.x) {
            uint32_t gate = i - st_recurrent_gates_at(r.shape, 0), row = gate / (2 * group);
            uint32_t value = i == 0 ? sequence.cached + rows : 0;
            if (i > 0 && row < tentative)
                value = __float_as_uint(new_gate(rows + row, gate % (2 * group)));
            *tail(pages, i < before ? i : end + i - before) = value;
        }
    }
};

/* A lane's part of the vector at `index`, in the stepped sequences' scratch memory. */
__device__ inline float4 *step_vector(const Recurrence &r, uint32_t sequence, uint32_t index,
                                      int token) {
    size_t place = (sequence * convolved_vectors(r) + index) * ST_STEP_TOKENS + TENTATIVE + token;
    return reinterpret_cast<float4 *>(r.step_vectors + place * DIM) + lane_index();
}

__device__ inline HeadStep *head_step(const Recurrence &r, uint32_t sequence, uint32_t value_head) {
    return r.head_steps + sequence * r.shape.value_heads + value_head;
}

__device__ inline st_state_chunk find_chunk(const Recurrence &r, uint32_t index) {
    const uint32_t *words = reinterpret_cast<const uint32_t *>(r.sequences) + r.plan.chunks;
    return reinterpret_cast<const st_state_chunk *>(words)[index];
}

/* In the chunks' scratch memory. */
__device__ inline uint16_t *chunk_vector(const Recurrence &r, uint32_t index, uint32_t slot) {
    return r.vectors + (size_t{index} * r.slots + slot) * DIM;
}

__device__ inline ChunkRow *chunk_row(const Recurrence &r, uint32_t value_head, uint32_t slot) {
    return r.chunk_rows + size_t{value_head} * r.slots + slot;
}

} // namespace st::recurrent
