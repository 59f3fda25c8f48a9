#include "engine/step/nominal_costs.h"

#include <math.h>

/* An H100's. On a slower card the host's delays are overrated, so it gets fewer drafts. */
static const double READ_BYTES_PER_S = 3e12, LAYER_S = 15e-6;
static const double ROW_SHARE = 0.015; /* of a step, beside the experts that the row chooses */

static double bytes_of_experts(const st_model *model, uint32_t count) {
    uint32_t bits = st_model_quantized_bits(model), layers = 0;
    for (uint32_t i = 0; i < model->layers; i++)
        layers += st_layer_has_experts(&model->layer[i]);
    return 3.0 * layers * count * model->experts.width * model->hidden * (bits ? bits : 16) / 8;
}

/* Of one row, through weights of this size. */
static double pass_s(const st_model *model, double bytes, uint32_t ranks) {
    double unread = bytes_of_experts(model, model->experts.count - model->experts.per_token);
    return model->layers * LAYER_S + fmax(bytes - unread, 0) / ranks / READ_BYTES_PER_S;
}

st_nominal_costs st_nominal_costs_of(const st_model *model, uint32_t ranks,
                                     const st_drafter_model *drafter) {
    st_nominal_costs costs = {.step_s = pass_s(model, (double)st_model_weight_bytes(model), ranks)};
    costs.row_s = ROW_SHARE * costs.step_s +
                  bytes_of_experts(model, model->experts.per_token) / ranks / READ_BYTES_PER_S;
    if (drafter) {
        bool shares_output = drafter->method == ST_SPECULATION_MTP;
        double output = shares_output ? 2.0 * drafter->logit_width * model->hidden : 0;
        costs.pass_s =
            pass_s(&drafter->model, (double)st_drafter_weight_bytes(drafter) + output, 1);
    }
    return costs;
}
