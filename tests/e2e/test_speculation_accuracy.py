"""What speculation promises on any device: transformers' results, and a lone request that repeats.

ST_TEST_DEVICE=cuda runs this on the first GPU, on both CUDA tiers.
"""

import pytest

import cases
from harness import Server
from head_cases import make_trained, trained_prompts
from test_accuracy import DEVICE, assert_follows
from test_cluster import results
from test_speculation import totals
from tiers import DEVICE_TIERS, server_config

# The trained model that is served, and the one that drafts for it.
PAIRS = {
    "ngram": ("llama", None),
    "draft": ("qwen3_5", "llama"),
    "eagle3": ("llama", "eagle3"),
    "mtp": ("qwen3_5", None),
}

pytestmark = [
    pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE]),
    pytest.mark.parametrize("method", PAIRS),
]


def serve(folder, method, tier, **speculation):
    model, drafter = PAIRS[method]
    speculation["method"] = method
    if drafter:
        speculation["model"] = str(make_trained(folder, drafter))
    config = server_config(tier, ["both"], blocks=32) | {"speculation": speculation}
    return Server(make_trained(folder, model), config)


def test_accepted_and_rejected_drafts_leave_transformers_results(tmp_path, method, tier):
    errors, *expected = cases.read_expected(f"trained-{PAIRS[method][0]}")
    for case, prompt in zip(expected, trained_prompts(), strict=True):
        case["prompt_ids"] = prompt
    with serve(tmp_path, method, tier, min_drafts=3) as server:
        drafted, accepted = totals(assert_follows(server, expected, errors["fp16"]))
    assert 0 < accepted < drafted


def test_a_request_that_runs_alone_repeats_exactly(tmp_path, method, tier):
    """The worker chooses the drafts after the first, which so small a model would not repay.
    Prompts are shorter than a block, so none is ever cached."""
    prompts = [prompt[:40] for prompt in trained_prompts()[::2]]
    fields = {"max_tokens": 100, "ignore_eos": True, "logprobs": 2, "seed": 1}

    def run_each(server):
        return results([server.generate(prompt, **fields) for prompt in prompts])

    with serve(tmp_path, method, tier, min_drafts=1) as server:
        assert run_each(server) == run_each(server)
        assert totals(server.wait_idle())[0] > 0
