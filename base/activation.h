/* The functions that stand between an MLP's layers, and that weigh a mixture's experts. */
#pragma once

/* What follows the first layer of an MLP that has no gate. */
typedef enum {
    ST_ACTIVATION_NONE,
    ST_ACTIVATION_RELU,
    ST_ACTIVATION_GELU,
    ST_ACTIVATION_GELU_TANH,
} st_activation;

/* How a gated MLP joins the outputs of its gate and its up projection. */
typedef enum {
    ST_GATE_SILU, /* gate × sigmoid(gate) × up */
    /* gpt-oss's: g × sigmoid(ST_GATE_SLOPE × g) × (u + 1), where g is the gate capped at
     * ST_GATE_LIMIT, and u is the up projection clamped to ± ST_GATE_LIMIT. */
    ST_GATE_CLAMPED,
    ST_GATE_GELU_TANH, /* gelu(gate) × up */
} st_gate;

#define ST_GATE_SLOPE 1.702F
#define ST_GATE_LIMIT 7.0F

/* How a router's logits become the weights of the experts that it has chosen. */
typedef enum {
    ST_ROUTER_SOFTMAX_OF_CHOSEN, /* the weights sum to 1 */
    ST_ROUTER_SOFTMAX_OF_ALL,    /* the other experts' share is left out */
} st_router_kind;
