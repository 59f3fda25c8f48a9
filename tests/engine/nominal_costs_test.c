#include <criterion/criterion.h>

#include "engine/step/nominal_costs.h"
#include "tests/scratch.h"

TestSuite(nominal_costs, .init = scratch_open, .fini = scratch_close);

#define LLAMA_8B                                                                                   \
    ",'hidden_size':4096,'intermediate_size':14336,'num_hidden_layers':32,"                        \
    "'num_attention_heads':32,'num_key_value_heads':8,'vocab_size':128256"
#define SMOL_360M                                                                                  \
    ",'hidden_size':960,'intermediate_size':2560,'num_hidden_layers':32,"                          \
    "'num_attention_heads':15,'num_key_value_heads':5,'vocab_size':49152"
#define QWEN_30B                                                                                   \
    ",'model_type':'qwen3_moe','hidden_size':2048,'moe_intermediate_size':768,"                    \
    "'num_hidden_layers':48,'num_attention_heads':32,'num_key_value_heads':4,'head_dim':128,"      \
    "'num_experts':128,'num_experts_per_tok':8,'vocab_size':151936,"                               \
    "'quantization_config':{'quant_method':'fp8'}"

static st_model model;

static st_nominal_costs costs_of(const char *members, const st_drafter_model *drafter) {
    st_error error;
    scratch_write_config(members);
    cr_assert(st_model_read(&model, scratch_folder(), &error), "%s", error.message);
    return st_nominal_costs_of(&model, 1, drafter);
}

Test(nominal_costs, steps_are_within_a_third_of_those_measured_on_an_h100) {
    cr_expect_float_eq(costs_of(LLAMA_8B, NULL).step_s / 5.25e-3, 1, 0.33);
    cr_expect_float_eq(costs_of(SMOL_360M, NULL).step_s / 0.59e-3, 1, 0.33);
    cr_expect_float_eq(costs_of(QWEN_30B, NULL).step_s / 2.43e-3, 1, 0.33);
}

Test(nominal_costs, a_row_costs_much_more_where_it_reads_experts_of_its_own) {
    st_nominal_costs dense = costs_of(LLAMA_8B, NULL), sparse = costs_of(QWEN_30B, NULL);
    cr_expect_lt(dense.row_s, 0.02 * dense.step_s);
    cr_expect_gt(sparse.row_s, 0.2 * sparse.step_s);
}

Test(nominal_costs, a_draft_models_pass_costs_what_its_own_step_would) {
    static st_drafter_model drafter = {.method = ST_SPECULATION_DRAFT};
    double alone_s = costs_of(SMOL_360M, NULL).step_s;
    drafter.model = model;
    cr_expect_eq(costs_of(LLAMA_8B, &drafter).pass_s, alone_s);
}
