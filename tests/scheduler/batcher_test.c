#include <criterion/criterion.h>

#include "base/random.h"
#include "scheduler/worker/batcher.h"
#include "scheduler/worker/transfer.h"
#include "tests/scheduler/step_times.h"

static st_block_manager *manager;
static st_queues *queues;
static st_cost_model *costs;
static st_batcher *batcher;
static st_worker_sequence seqs[400];
static st_block_hash hashes[4][256]; /* of four texts */
static uint32_t stages = 1;
static st_draft_options drafts;
static size_t seq_count;

static void open_worker(uint32_t blocks, double ttft_s, double tpot_s) {
    manager = st_block_manager_create(st_cache_layout_uniform(64), blocks);
    costs = warm_cost_model();
    batcher = st_batcher_create(
        manager, costs,
        (st_batcher_options){8192, 1024, 128, ttft_s, tpot_s, stages, false, drafts});
    queues = st_batcher_queues(batcher);
    for (uint32_t text = 0; text < ST_COUNT(hashes); text++)
        for (uint32_t i = 0; i < ST_COUNT(hashes[0]); i++)
            hashes[text][i] = (st_block_hash){{st_random_bits(text, i)}};
}

static void retire(void) {
    const st_plan *plan = st_batcher_oldest(batcher);
    for (uint32_t i = 0; i < plan->count; i++) {
        st_worker_sequence *seq = plan->entries[i].seq;
        if (!plan->entries[i].draws || !st_batcher_wants_token(seq))
            continue;
        seq->hash_count = seq->hashes ? (seq->length + 1) / 64 : 0;
        st_batcher_accept(batcher, seq, seq->length + 1 == seq->limit);
    }
    st_batcher_retire(batcher, true_step_s(plan->work));
}

/* Returns how many blocks were restored. */
static uint32_t swap(void) {
    uint32_t restored = 0;
    for (st_transfer *transfer; (transfer = st_transfer_next(queues));) {
        restored += transfer->kind == ST_TRANSFER_RESTORE ? transfer->count : 0;
        st_transfer_end(queues, transfer, transfer->count);
    }
    return restored;
}

static void close_worker(void) {
    swap();
    for (size_t i = 0; i < seq_count; i++)
        st_queues_cancel(queues, &seqs[i]);
    while (st_batcher_oldest(batcher))
        retire();
    while (st_queues_collect(queues))
        seq_count--;
    cr_expect_eq(seq_count, 0);
    st_batcher_free(batcher);
    st_cost_model_free(costs);
    st_block_manager_free(manager);
}

TestSuite(batcher, .fini = close_worker);

static st_worker_sequence *add(uint32_t prompt, uint32_t outputs) {
    st_worker_sequence *seq = &seqs[seq_count++];
    *seq =
        (st_worker_sequence){.prompt_length = prompt, .length = prompt, .limit = prompt + outputs};
    st_queues_add(queues, seq);
    return seq;
}

static st_worker_sequence *add_text(uint32_t text, uint32_t prompt, uint32_t outputs) {
    st_worker_sequence *seq = &seqs[seq_count++];
    *seq = (st_worker_sequence){.prompt_length = prompt,
                                .length = prompt,
                                .limit = prompt + outputs,
                                .hashes = hashes[text],
                                .hash_count = prompt / 64};
    st_queues_add(queues, seq);
    return seq;
}

/* Runs all that there is to run, and returns how many rows that took. */
static uint32_t drain(void) {
    for (uint32_t rows = 0;;) {
        for (const st_plan *plan; (plan = st_batcher_plan(batcher));)
            rows += plan->work.rows;
        if (queues->first_unstarted)
            swap();
        else if (st_batcher_oldest(batcher))
            retire();
        else
            return rows;
    }
}

static st_step_work step(void) {
    const st_plan *plan = st_batcher_plan(batcher);
    cr_assert(plan);
    retire();
    return plan->work;
}

static void start_decoding(uint32_t count, uint32_t context) {
    for (uint32_t i = 0; i < count; i++)
        add(context, 4000);
    while (seqs[count - 1].length == context)
        step();
}

Test(batcher, the_second_step_is_planned_before_the_first_token_is_known) {
    open_worker(100, INFINITY, INFINITY);
    st_worker_sequence *seq = add(100, 3);
    const st_plan *first = st_batcher_plan(batcher), *second = st_batcher_plan(batcher);
    cr_assert(first && second);
    cr_expect(first->entries[0].rows == 100 && first->entries[0].first_draw);
    cr_expect(second->entries[0].cached == 100 && second->entries[0].rows == 1);
    cr_expect(second->entries[0].draws && !second->entries[0].first_draw);
    cr_expect_null(st_batcher_plan(batcher));
    retire();
    cr_expect(st_batcher_plan(batcher));
    retire();
    cr_expect_null(st_batcher_plan(batcher), "no step is spent past the limit");
    retire();
    cr_expect(seq->state == ST_SEQ_RELEASED && seq->length == 103);
}

Test(batcher, a_stop_frees_nothing_until_the_extra_step_has_retired) {
    open_worker(100, INFINITY, INFINITY);
    st_worker_sequence *seq = add(64, 10);
    cr_assert(st_batcher_plan(batcher) && st_batcher_plan(batcher));
    st_batcher_accept(batcher, seq, true);
    st_batcher_retire(batcher, 0);
    cr_expect_eq(st_page_pool_used(manager->pool), 2);
    retire();
    cr_expect(st_page_pool_used(manager->pool) == 0 && seq->length == 65);
}

Test(batcher, a_long_prompt_is_cut_to_whole_tiles_that_keep_the_tpot_objective) {
    open_worker(10000, 0.5, 0.025);
    start_decoding(32, 1200);
    st_worker_sequence *prompt = add(16000, 1);
    for (st_step_work work = step(); prompt->length == 16000; work = step()) {
        cr_assert_eq(work.rows % 128, 0, "%u rows", work.rows);
        cr_assert_eq(work.outputs, 32);
        cr_assert(true_step_s(work) > 0.017 && true_step_s(work) < 0.0275, "%g", true_step_s(work));
    }
}

Test(batcher, a_sequence_that_waited_to_move_here_still_keeps_the_tpot_objective) {
    open_worker(10000, 0.5, 0.025);
    start_decoding(32, 1200);
    add(100000, 1);
    step();
    st_worker_sequence *moved = &seqs[seq_count++];
    *moved = (st_worker_sequence){.prompt_length = 1, .length = 2, .limit = 22};
    st_queues_add(queues, moved);
    double arrived_s = queues->clock_s;
    queues->clock_s += 3 * 0.025;
    while (moved->length < moved->limit)
        cr_assert_gt(step().rows, 128, "prefill goes on");
    cr_expect_leq((queues->clock_s - arrived_s) / 20, 0.025);
}

Test(batcher, with_nothing_decoding_prefill_ignores_the_objectives) {
    open_worker(10000, 0.001, 0.001);
    add(8192, 1);
    cr_expect_eq(step().rows, 8192);
    add(10000, 1);
    cr_expect_eq(step().rows, 2048, "one that must be cut anyway leaves gaps for others");
}

Test(batcher, two_of_the_longest_steps_are_never_in_flight) {
    open_worker(10000, 0.15, 0.025);
    add(8192, 1);
    cr_expect_eq(st_batcher_plan(batcher)->work.rows, 8192);
    add(8192, 1);
    cr_expect_leq(st_batcher_plan(batcher)->work.rows, 2560);
}

Test(batcher, a_short_prompt_does_not_wait_behind_a_long_one) {
    open_worker(10000, 0.5, 0.025);
    start_decoding(32, 1200);
    st_worker_sequence *long_prompt = add(16000, 1);
    step();
    add(8000, 1);
    st_worker_sequence *short_prompt = add(100, 1);
    step();
    cr_expect_eq(short_prompt->state, ST_SEQ_RELEASED);
    cr_expect_lt(long_prompt->scheduled_tokens, 2000);
}

Test(batcher, a_prompt_that_has_missed_its_objective_yields_to_one_that_can_meet_it) {
    open_worker(10000, 0.5, 0.025);
    start_decoding(32, 1200);
    st_worker_sequence *late = add(2000, 1);
    queues->clock_s += 1;
    st_worker_sequence *fresh = add(3000, 1);
    while (fresh->state != ST_SEQ_RELEASED)
        step();
    cr_expect_lt(late->scheduled_tokens, 1000);
}

Test(batcher, endless_short_prompts_starve_a_long_one_of_neither_rows_nor_blocks) {
    open_worker(140, 0.05, 0.025);
    st_worker_sequence *long_prompt = add(8000, 1);
    while (long_prompt->state != ST_SEQ_RELEASED) {
        cr_assert_lt(seq_count, ST_COUNT(seqs) - 8);
        while (queues->seqs[ST_SEQ_WAITING].count < 8)
            add(500, 3);
        step();
    }
    cr_expect_gt(seq_count, 20, "the short ones went first");
}

Test(batcher, equal_prompts_that_come_together_are_read_once) {
    open_worker(100, 0.5, 0.025);
    for (int i = 0; i < 8; i++)
        add_text(0, 1000, 1);
    cr_expect_eq(drain(), 1000 + 7 * (1000 - 960));
    cr_expect(seqs[0].reused == 0 && seqs[7].reused == 960);
    cr_expect_eq(st_page_pool_cached(manager->pool), 15);
}

Test(batcher, those_that_wait_for_a_prefix_compute_it_when_its_writer_is_cancelled) {
    open_worker(1000, 0.001, 0.001);
    st_worker_sequence *first = add_text(0, 10000, 1), *second = add_text(0, 10000, 1);
    cr_assert_eq(step().rows, 2048);
    cr_assert_eq(second->state, ST_SEQ_WAITING);
    st_queues_cancel(queues, first);
    cr_expect_eq(drain(), 10000 - 2048);
}

Test(batcher, a_plan_counts_the_tokens_that_several_decoding_sequences_read) {
    open_worker(200, 0.5, 0.025);
    for (int i = 0; i < 5; i++)
        add_text(i == 4, 1030, 20);
    st_step_work work = {0};
    for (int i = 0; i < 10; i++)
        work = step();
    cr_assert_eq(work.rows, 5);
    cr_expect_eq(work.repeated_tokens, 3 * 1024);
}

Test(batcher, the_block_that_a_last_token_fills_is_cached_too) {
    open_worker(100, 0.5, 0.025);
    add_text(0, 100, 28);
    cr_expect_eq(drain(), 128);
    st_worker_sequence *next_turn = add_text(0, 150, 1);
    drain();
    cr_expect_eq(next_turn->reused, 128);
}

Test(batcher, what_was_computed_beside_logits_that_are_not_finite_is_not_cached) {
    open_worker(100, 0.5, 0.025);
    add_text(0, 130, 1);
    drain();
    st_worker_sequence *failing = add_text(0, 300, 1);
    cr_assert(st_batcher_plan(batcher));
    st_batcher_reject(batcher, failing);
    retire();
    cr_expect_eq(st_page_pool_cached(manager->pool), 2);
}

Test(batcher, the_end_of_the_least_recently_used_prefix_is_evicted_first) {
    open_worker(12, 0.5, 0.025);
    for (uint32_t text = 0; text < 4; text++) {
        add_text(text == 2 ? 0 : text, 4 * 64 + 1, 1);
        drain();
    }
    cr_expect_eq(seqs[2].reused, 4 * 64);
    st_worker_sequence *oldest = add_text(1, 4 * 64 + 1, 1);
    drain();
    cr_expect_eq(oldest->reused, 3 * 64);
}

Test(batcher, a_prefix_that_others_have_pushed_out_comes_back_from_the_host_tier) {
    open_worker(40, 0.5, 0.025);
    st_block_manager_set_host_pages(manager, 120);
    for (uint32_t text = 0; text < 3; text++) {
        add_text(text, 39 * 64 + 1, 1);
        drain();
    }
    add_text(0, 39 * 64 + 1, 1);
    cr_expect_eq(drain(), 1);
}

Test(batcher, with_a_host_tier_a_preempted_sequence_recomputes_only_its_last_blocks) {
    open_worker(40, 0.5, 0.025);
    st_block_manager_set_host_pages(manager, 80);
    add_text(0, 1000, 1500);
    add_text(1, 1000, 1500);
    cr_expect_lt(drain(), 2 * 2500 + 2 * 64);
    cr_expect_eq(queues->preemptions, 1);
}

Test(batcher, a_pipeline_gives_each_stage_a_part_of_the_decoding_sequences) {
    stages = 3;
    open_worker(100, INFINITY, INFINITY);
    for (int i = 0; i < 12; i++)
        add(10, 50);
    step();
    for (int i = 0; i < 3; i++)
        cr_assert_eq(st_batcher_plan(batcher)->count, 4);
    cr_expect_null(st_batcher_plan(batcher), "every sequence's token is in flight");
    retire();
    cr_expect_eq(st_batcher_plan(batcher)->count, 4);
}

Test(batcher, its_slack_shrinks_as_it_decodes_more) {
    open_worker(10000, 0.5, 0.025);
    st_worker_throughput idle = st_batcher_throughput(batcher);
    double truth = 2048 / true_step_s(mixed_work(0, 0, 0, 2048));
    cr_expect(fabs(idle.prefill_tokens_per_s / truth - 1) < 0.1);
    start_decoding(200, 1000);
    step();
    float slack = st_batcher_throughput(batcher).slack_tokens_per_s;
    cr_expect(slack > 0.3 * truth && slack < 0.6 * truth, "%g", slack);
}

Test(batcher, prompts_share_a_step_only_within_a_third_of_the_ttft_objective) {
    open_worker(10000, 0.150, 0.025);
    for (int i = 0; i < 10; i++)
        add(1000, 1);
    st_step_work work = step();
    cr_expect(work.rows > 2000 && true_step_s(work) < 0.053, "%u rows", work.rows);
    cr_expect_eq(work.rows % 256, 0);
}

Test(batcher, an_objective_that_cannot_be_met_does_not_stop_prefill) {
    open_worker(10000, 1e-6, 1e-6);
    start_decoding(120, 100);
    st_worker_sequence *prompt = add(1000, 1);
    step();
    cr_expect_eq(prompt->scheduled_tokens, 256 - 120);
}

Test(batcher, for_throughput_alone_steps_are_full) {
    open_worker(10000, INFINITY, INFINITY);
    for (int i = 0; i < 300; i++)
        add(128, 128);
    for (int i = 0; i < 4; i++)
        cr_expect_eq(step().rows, 8192);
}

Test(batcher, short_of_a_block_only_the_youngest_is_preempted_and_it_goes_first) {
    open_worker(6, INFINITY, INFINITY);
    st_worker_sequence *oldest = add(60, 100), *middle = add(50, 100), *youngest = add(40, 100);
    st_worker_sequence *later = add(1, 100);
    cr_assert(st_batcher_plan(batcher));
    st_queues_cancel(queues, later);
    later = add(300, 1);
    while (oldest->length < 140) {
        while (st_batcher_plan(batcher))
            continue;
        retire();
    }
    cr_expect_eq(queues->preemptions, 1);
    cr_expect_eq(middle->state, ST_SEQ_RUNNING);
    cr_expect(queues->seqs[ST_SEQ_WAITING].first == youngest && youngest->next == later);
    cr_expect_gt(youngest->length, 100, "it keeps its tokens");
}

Test(batcher, a_sequence_that_needs_the_whole_pool_is_served) {
    open_worker(4, INFINITY, INFINITY);
    cr_expect(st_block_manager_can_ever_fit(manager, 4 * 64 + 1));
    cr_expect_not(st_block_manager_can_ever_fit(manager, 4 * 64 + 2));
    st_worker_sequence *seq = add(4 * 64, 1);
    step();
    cr_expect_eq(seq->state, ST_SEQ_RELEASED);
}

Test(page_pool, a_shared_page_is_free_only_when_its_last_reference_goes) {
    st_page_pool *pool = st_page_pool_create(3);
    uint32_t blocks[3];
    cr_assert(st_page_pool_take(pool, 2, blocks));
    cr_expect_not(st_page_pool_take(pool, 2, blocks));
    st_page_pool_retain(pool, blocks, 1);
    st_page_pool_release(pool, blocks, 2);
    cr_expect(st_page_pool_used(pool) == 1 && st_page_pool_available(pool) == 2);
    cr_assert(st_page_pool_take(pool, 2, blocks + 1));
    cr_expect(blocks[1] != blocks[0] && blocks[2] != blocks[0]);
    st_page_pool_release(pool, blocks, 3);
    cr_expect_eq(st_page_pool_available(pool), 3);
    st_page_pool_free(pool);
}

Test(batcher, a_prompt_is_scored_once_and_in_order_across_a_preemption) {
    open_worker(200, INFINITY, INFINITY);
    add(10, 100);
    st_worker_sequence *seq = add(3000, 1);
    seq->score_from = 1;
    uint32_t next = 1;
    for (int step = 0; step < 10; step++) {
        const st_plan *plan = st_batcher_plan(batcher);
        cr_assert_leq(plan->work.outputs, 1024);
        for (uint32_t i = 0; i < plan->count; i++) {
            const st_plan_entry *entry = &plan->entries[i];
            if (entry->seq != seq || entry->scores + entry->draws == 0)
                continue;
            cr_assert_eq(st_plan_entry_first_position(entry), next);
            next += entry->scores + entry->draws;
        }
        if (step == 1)
            st_queues_preempt(queues, seq);
        retire();
    }
    cr_expect_eq(next, 3001);
    cr_expect_eq(queues->preemptions, 1);
}

/* A prompt of 40 blocks and this many tokens, most of it in the host tier, with no room to return.
 */
static st_worker_sequence *add_stranded(uint32_t tail) {
    open_worker(64, 1, 0.025);
    st_block_manager_set_host_pages(manager, 256);
    for (uint32_t text = 0; text < 2; text++) {
        add_text(text, (text ? 63 : 40) * 64 + 1, 1);
        drain();
    }
    st_worker_sequence *decoding = add(30 * 64, 1500);
    while (decoding->length == decoding->prompt_length) {
        if (st_batcher_plan(batcher))
            retire();
        swap();
    }
    st_worker_sequence *stranded = add_text(0, 40 * 64 + tail, 1);
    cr_assert(stranded->prefix.in_host && stranded->prefix.blocks == 40);
    return stranded;
}

static void expect_served_soon(const st_worker_sequence *seq) {
    for (int i = 0; i < 10; i++) {
        step();
        swap();
    }
    cr_expect_eq(seq->state, ST_SEQ_RELEASED);
}

Test(batcher, a_short_prompt_passes_one_that_has_no_room_to_be_restored) {
    st_worker_sequence *stranded = add_stranded(50);
    expect_served_soon(add(5, 1));
    cr_expect_eq(stranded->state, ST_SEQ_WAITING);
}

Test(batcher, a_short_prompt_passes_it_even_if_it_has_fewer_rows_to_go) {
    add_stranded(1);
    expect_served_soon(add(5, 1));
    expect_served_soon(add_text(0, 2 * 64 + 5, 1));
}

Test(batcher, nothing_passes_it_once_it_is_overdue) {
    st_worker_sequence *stranded = add_stranded(50);
    queues->clock_s += 13;
    st_worker_sequence *later = add(5, 1);
    while (stranded->state == ST_SEQ_WAITING) {
        cr_assert_eq(later->state, ST_SEQ_WAITING);
        if (st_batcher_plan(batcher))
            retire();
        swap();
    }
    drain();
    cr_expect(stranded->state == ST_SEQ_RELEASED && later->state == ST_SEQ_RELEASED);
}

/* Decoding sequences whose drafts are accepted with this chance. Returns the next step's rows. */
static uint32_t rows_with_drafts(uint32_t sequences, float chance) {
    drafts.most = 7;
    open_worker(10000, 0.5, 0.025);
    start_decoding(sequences, 65);
    step();
    for (uint32_t i = 0; i < sequences; i++)
        seqs[i].outlook = (st_draft_outlook){true, chance, chance};
    return st_batcher_plan(batcher)->work.rows;
}

Test(batcher, drafts_that_are_likely_fill_a_small_step_and_the_next_waits_for_it) {
    cr_expect_eq(rows_with_drafts(2, 0.9F), 2 * 8);
    cr_expect_null(st_batcher_plan(batcher));
    retire();
    cr_expect_eq(seqs[0].computed_tokens, seqs[0].length - 1, "rejected rows do not count");
    cr_expect(st_batcher_plan(batcher)->entries[0].first_draw, "the slot is reset after them");
}

Test(batcher, drafts_that_are_unlikely_cost_no_row_and_no_wait) {
    cr_expect_eq(rows_with_drafts(2, 0.03F), 2);
    cr_expect_not_null(st_batcher_plan(batcher));
}

Test(batcher, a_step_that_is_bound_by_arithmetic_takes_no_doubtful_drafts) {
    cr_expect_eq(rows_with_drafts(390, 0.3F), 390);
}

/* As above, with a drafter whose pass takes this share of a plain step, whatever its rows. */
static uint32_t rows_with_a_drafter(uint32_t sequences, float chance, double share) {
    static st_cost_model *pass;
    pass = st_cost_model_create();
    double plain_s = true_step_s(mixed_work(sequences, 65, 0, 0));
    for (uint32_t rows = 1; rows <= 64; rows *= 2)
        st_cost_model_observe(pass, mixed_work(rows, 65, 0, 0), share * plain_s);
    drafts.pass_costs = pass;
    return rows_with_drafts(sequences, chance);
}

/* Drafts that are right half the time make 1.5, 1.75 and 1.875 tokens, in 1.1, 1.2 and 1.3 steps.
 */
Test(batcher, a_drafter_stops_at_the_count_that_makes_the_most_tokens_a_second) {
    cr_expect_eq(rows_with_a_drafter(1, 0.5F, 0.1), 1 + 2);
}

Test(batcher, a_drafter_that_costs_more_than_it_gains_is_not_run) {
    cr_expect_eq(rows_with_a_drafter(1, 0.5F, 0.6), 1);
    cr_expect_not_null(st_batcher_plan(batcher));
}

Test(batcher, many_sequences_repay_a_pass_that_none_of_them_could_alone) {
    cr_expect_eq(rows_with_a_drafter(16, 0.5F, 0.3), 16 * 2);
}

Test(batcher, where_rows_change_rounding_no_timing_decides_a_lone_requests_drafts) {
    drafts.rows_change_rounding = true;
    drafts.nominal = (st_nominal_costs){.step_s = 5e-3, .row_s = 1e-4};
    uint32_t rows = rows_with_drafts(1, 0.6F);
    retire();
    for (uint32_t i = 0; i < 100; i++) { /* as if each row took a whole step */
        st_step_work work = mixed_work(1 + i % 8, 65, 0, 0);
        st_cost_model_observe(costs, work, 0.1 * work.rows);
    }
    cr_expect(rows > 1 && st_batcher_plan(batcher)->work.rows == rows);
}

Test(batcher, a_lone_request_takes_no_doubtful_drafts_where_the_idle_time_is_half_a_step) {
    drafts.rows_change_rounding = true;
    drafts.nominal = (st_nominal_costs){.step_s = 6e-4, .row_s = 1e-5};
    cr_expect_eq(rows_with_drafts(1, 0.3F), 1);
}
