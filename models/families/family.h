/* A family describes how one kind of checkpoint maps onto the one forward pass. */
#pragma once

#include "models/fields.h"
#include "models/model.h"

/* Modules by name, without ".weight" or ".bias". A layer's follow "<layers>.<index>.". */
typedef struct {
    const char *prefix; /* before all but the head, unless the bare model was saved */
    const char *embedding, *layers, *final_norm, *head;
    const char *attention_norm, *query, *key, *value, *output;
    const char *mlp_norm, *gate, *up, *down;
} st_tensor_names;

struct st_family {
    const char *model_type, *architecture; /* as config.json has them */
    st_tensor_names tensors;
    /* Fills in the shape and positions, with transformers' defaults for this family. */
    void (*read_config)(st_model *model, st_fields *config);
};

extern const st_family ST_FAMILY_LLAMA;

/* Bounds that keep every product of sizes within 64 bits, and every width within 32. */
enum {
    ST_MAX_LAYERS = 1024,
    ST_MAX_HEADS = 1024,
    ST_MAX_WIDTH = 1 << 20,
    ST_MAX_VOCABULARY = 1 << 22,
    ST_MAX_POSITIONS = 1 << 24, /* the last that fp32 counts exactly */
};
