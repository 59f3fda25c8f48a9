/* What several families read alike. */
#pragma once

#include "models/families/family.h"

extern const st_tensor_names ST_LLAMA_TENSORS;

/* For keys that are left out. 0 derives the value from the others. */
typedef struct {
    uint32_t intermediate, vocabulary, kv_heads, head_dim, max_positions;
} st_llama_defaults;

/* Llama's layout: RMS norms, RoPE and a gated MLP. It leaves biases and windows to the caller. */
void st_family_read_llama(st_model *model, st_fields *config, st_llama_defaults defaults);

/* GPT-2's layout, given the model's `hidden` and `heads`: layer norms, learned positions, a KV head
 * for each query head, and an MLP with no gate. */
void st_family_read_gpt(st_model *model, st_fields *config, const char *default_activation);

/* sliding_window, or 0 if it is null or no context is longer. */
uint32_t st_family_read_window(const st_model *model, st_fields *config, uint32_t fallback);

/* Gives the model's window to the layers that layer_types names, or else to those from `first`. */
void st_family_choose_windowed(st_model *model, st_fields *config, int64_t first);
