/* A family describes how one kind of checkpoint maps onto the one forward pass. */
#pragma once

#include "base/vocabulary.h"
#include "models/fields.h"
#include "models/model.h"

/* One way to name a layer's experts. They are stored one by one, or stacked. */
typedef struct {
    const char *router;
    const char *each, *parts[3]; /* "<each>.<index>.<part>", for the gate, up and down */
    /* Whole tensors, [experts][outputs][inputs]. The gate's rows come before the up's. */
    const char *gate_up_stack, *down_stack;
    /* gpt-oss's stacks: the gate's and the up's outputs alternate, and 16-bit ones are transposed.
     */
    bool interleaved;
    const char *shared[3], *shared_gate;
    /* Of experts beside an MLP: their two norms, and that of the MLP's output. Then two whole
     * tensors: the gain that the router reads through, and a scale for each expert. */
    const char *norm, *output_norm, *mlp_output_norm, *router_norm, *scales;
} st_expert_names;

typedef struct {
    const char *qkv, *output_gate, *gates[2], *convolution, *norm, *output;
    const char *log_rates, *time_biases; /* whole tensors */
    /* `qkv` has the output gate too, and `gates[0]` both gates. Their outputs go key head by key
     * head.
     */
    bool fused;
} st_recurrent_names;

/* Modules by name, without ".weight" or ".bias". A layer's follow "<layers>.<index>.". */
typedef struct {
    const char *prefix; /* before all but the head, unless the bare model was saved */
    const char *embedding, *positions, *project_in, *layers, *final_norm, *project_out, *head;
    const char *attention_norm, *query, *key, *value, *query_norm, *key_norm, *output;
    const char *qkv;               /* in place of the three, which are then of one width */
    const char *sinks;             /* a whole tensor */
    const char *mlp_norm, *mlp[3]; /* the gate, up and down */
    const char *attention_output_norm, *mlp_output_norm;
    const char *layer_scale; /* a whole tensor */
    st_recurrent_names recurrent;
    /* The prefix and the head in checkpoints that have a vision tower, whose tensors are skipped.
     */
    struct {
        const char *prefix, *head;
    } beside_vision[2];
    st_expert_names experts[2]; /* the usual names, and any that other files have */
    bool transposed;            /* linear layers are stored as [inputs][outputs] */
} st_tensor_names;

struct st_family {
    const char *model_type, *architecture; /* as config.json has them */
    const st_tensor_names *tensors;
    /* Describes the model and each layer, with transformers' defaults for this family. For an
     * architecture that ends in ForConditionalGeneration, it is given text_config. */
    void (*read_config)(st_model *model, st_fields *config);
};

/* Bounds that keep every product of sizes within 64 bits, and every width within 32. */
enum {
    ST_MAX_HEADS = 1024,
    ST_MAX_WIDTH = 1 << 20,
    ST_MAX_POSITIONS = 1 << 24, /* the last that fp32 counts exactly */
};
