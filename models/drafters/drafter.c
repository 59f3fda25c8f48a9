#include "models/drafters/heads.h"
#include "models/weights/checkpoint.h"

bool st_drafter_choose(st_speculation *method, const st_config *config, const st_model *target,
                       const char *target_folder, const char *draft_folder, st_error *error) {
    *method = config->speculation.method;
    if (draft_folder) {
        bool is_head = st_eagle3_is_in(draft_folder);
        st_speculation found = is_head ? ST_SPECULATION_EAGLE3 : ST_SPECULATION_DRAFT;
        if (*method != ST_SPECULATION_AUTO && *method != found)
            return st_fail(error, "speculation.method is \"%s\", but %s holds %s; use \"%s\"",
                           st_speculation_name(*method), draft_folder,
                           is_head ? "an EAGLE-3 head" : "no EAGLE-3 head",
                           st_speculation_name(found));
        *method = found;
    } else if (*method == ST_SPECULATION_AUTO && config->worker_count > 0) {
        bool has_head = !config->dummy_weights && st_mtp_is_in(target_folder, target);
        *method = has_head ? ST_SPECULATION_MTP : ST_SPECULATION_NGRAM;
    }
    return true;
}

static bool read_draft_model(st_drafter_model *drafter, const char *folder, uint32_t context,
                             st_error *error) {
    const st_model *model = &drafter->model;
    if (!st_model_read(&drafter->model, folder, error))
        return false;
    drafter->logit_width = model->vocabulary;
    if (model->recurrent.key_heads > 0)
        return st_fail(error,
                       "%s: a draft model with recurrent layers is not supported; use one that has "
                       "only attention, or a head",
                       folder);
    if (model->ends.learned_positions && model->max_positions < context)
        return st_fail(error,
                       "%s: the draft model has %u positions, but a context may have %u; set "
                       "max_context to %u or less",
                       folder, model->max_positions, context, model->max_positions);
    return true;
}

bool st_drafter_read(st_drafter_model *drafter, st_speculation method, const char *folder,
                     const st_model *target, const st_config *config, st_error *error) {
    *drafter = (st_drafter_model){.method = method, .tap_width = target->hidden};
    if (method == ST_SPECULATION_MTP)
        return st_mtp_read(drafter, target, error);
    if (method == ST_SPECULATION_EAGLE3)
        return st_eagle3_read(drafter, folder, target, error);
    return read_draft_model(
        drafter, folder, config->max_context ? config->max_context : target->max_positions, error);
}

uint64_t st_drafter_page_bytes(const st_drafter_model *drafter, st_kv_dtype dtype,
                               uint32_t block_tokens) {
    const st_model *model = &drafter->model;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < model->layers; i++) {
        st_head_shape heads = st_model_heads(model, model->layer[i].attention.window > 0);
        bytes += (uint64_t)block_tokens * heads.kv_heads * st_kv_token_bytes(dtype, heads.head_dim);
    }
    uint64_t states = drafter->taps.count > 0 ? ST_HEAD_PAGE_STATES : 0;
    return bytes + states * ST_ROUND_UP(model->hidden, 2) * sizeof(uint16_t);
}

uint64_t st_drafter_weight_bytes(const st_drafter_model *drafter) {
    if (drafter->taps.count == 0)
        return st_model_weight_bytes(&drafter->model);
    st_head_checkpoint dummy;
    st_head_checkpoint_open(&dummy, drafter, "", true, &(st_error){0});
    uint64_t bytes = st_head_weights_bytes(&dummy.weights);
    st_head_checkpoint_close(&dummy);
    return bytes;
}
