/* A family describes how one kind of checkpoint maps onto the one forward pass. */
#pragma once

#include "models/fields.h"
#include "models/model.h"

/* Modules by name, without ".weight" or ".bias". A layer's follow "<layers>.<index>.". */
typedef struct {
    const char *prefix; /* before all but the head, unless the bare model was saved */
    const char *embedding, *positions, *project_in, *layers, *final_norm, *project_out, *head;
    const char *attention_norm, *query, *key, *value, *query_norm, *key_norm, *output;
    const char *qkv; /* in place of the three, which are then of one width */
    const char *mlp_norm, *gate, *up, *down;
    bool transposed; /* linear layers are stored as [inputs][outputs] */
} st_tensor_names;

struct st_family {
    const char *model_type, *architecture; /* as config.json has them */
    const st_tensor_names *tensors;
    /* Describes the model, with transformers' defaults for this family. */
    void (*read_config)(st_model *model, st_fields *config);
};

extern const st_family ST_FAMILY_LLAMA, ST_FAMILY_MISTRAL, ST_FAMILY_QWEN2, ST_FAMILY_QWEN3,
    ST_FAMILY_OPT, ST_FAMILY_GPT2;

/* Bounds that keep every product of sizes within 64 bits, and every width within 32. */
enum {
    ST_MAX_HEADS = 1024,
    ST_MAX_WIDTH = 1 << 20,
    ST_MAX_VOCABULARY = 1 << 22,
    ST_MAX_POSITIONS = 1 << 24, /* the last that fp32 counts exactly */
};
