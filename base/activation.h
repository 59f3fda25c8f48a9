/* What follows the first layer of an MLP that has no gate. */
#pragma once

typedef enum {
    ST_ACTIVATION_NONE,
    ST_ACTIVATION_RELU,
    ST_ACTIVATION_GELU,
    ST_ACTIVATION_GELU_TANH,
} st_activation;
