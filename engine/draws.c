#include "engine/draws.h"

#include <stdlib.h>

struct st_draws {
    st_device *device;
    const st_step_spec *spec;
    const st_tokenizer *tokenizer;
    int wake_fd;
};

st_draws *st_draws_create(st_device *device, const st_step_spec *spec,
                          const st_tokenizer *tokenizer, int wake_fd) {
    return st_copy(&(st_draws){device, spec, tokenizer, wake_fd}, 1, sizeof(st_draws));
}

void st_draws_free(st_draws *draws) {
    free(draws);
}

bool st_draws_ready(st_draws *draws, const st_plan *plan) {
    return draws && plan;
}

uint32_t st_draws_list(const st_draws *draws, const st_plan *plan, st_sample_request *requests) {
    (void)draws;
    uint32_t count = 0;
    for (uint32_t i = 0; i < plan->count; i++) {
        const st_plan_entry *entry = &plan->entries[i];
        const st_job *job = st_job_of(entry->run);
        uint32_t position = st_plan_entry_first_position(entry);
        for (uint32_t end = position + entry->scores; position < end; position++)
            requests[count++] = (st_sample_request){.sampling = job->sampling,
                                                    .slot = job->run.slot,
                                                    .scores = true,
                                                    .token = job->tokens[position]};
        if (entry->draws)
            requests[count++] = (st_sample_request){
                .sampling = job->sampling, .slot = job->run.slot, .position = position};
    }
    return count;
}
