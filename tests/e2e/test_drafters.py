"""Draft models and heads guess well. A wrong guess changes no token, so no other test sees one.

ST_TEST_DEVICE=cuda runs the tests of heads, and those that take a tier, on the first GPU.
"""

import json

import numpy as np
import pytest

import head_cases
import quantized_model as q
from harness import PATIENT, Server, run_stserve, workers
from head_cases import PERIOD, make_trained, sentence
from head_model import TAPS_KEY, make_eagle3, make_model_with_mtp, mtp_tensors
from joining import Agent, cluster_address, front, wait_state, write_secret
from probe import probe
from test_accuracy import DEVICE
from test_cluster import BLOCK, all_at_once, body, crowd, mixed_bodies, one_by_one, restarts
from test_hub import NAME, contents, hub  # noqa: F401
from test_parallel import serve
from test_speculation import totals
from tiers import DEVICE_TIERS, server_config
from tiny_model import CONFIGS, TOKENIZER_SIZE, make_tiny_model

THREE = {"min_drafts": 3, "max_drafts": 3}
ONE_THREAD = {"cpu": {"threads": 1}}


def recorded(name):
    lines = head_cases.EXPECTED_LOGITS.read_text().splitlines()
    return next(case for case in map(json.loads, lines) if case["name"] == name)


def head_logits(head, model, tier, seed):
    config = server_config(tier, ["both"], blocks=4) | ONE_THREAD
    config |= {"model": "probe", "dtype": "fp16", "cache": {"blocks": 4, "block_tokens": 16}}
    asked = {"config": json.dumps(config), "tokens": head_cases.prompt_of(seed)}
    return np.array(probe(head, model, [asked], program="head-probe"))


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
@pytest.mark.parametrize("name", head_cases.HEADS)
def test_a_heads_logits_are_pytorchs(tmp_path, name, tier):
    expected = recorded(name)
    found = head_logits(*head_cases.make_case(tmp_path, name), tier, expected["seed"])
    assert np.abs(found - expected["logits"]).max() < 2 * expected["error"]


# Qwen quantises the head with the model. ModelOpt leaves it alone, but for the shared output layer.
QUANTIZED_MTP = {
    "fp8-blocks": "fp8-blocks",
    "nvfp4": q.Format(
        {"^mtp": None, f"{q.LAYERS}|lm_head": q.modelopt_nvfp4},
        modelopt={"quant_algo": "W4A16_NVFP4", "group_size": 16, "exclude_modules": ["mtp*"]},
    ),
}


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
@pytest.mark.parametrize("format", QUANTIZED_MTP)
def test_a_quantised_models_mtp_head_gives_the_logits_of_its_values(tmp_path, format, tier):
    shape = head_cases.MTP_MODELS["mtp"] | {"model_type": "qwen3_5_text"}
    own, expected = mtp_tensors(CONFIGS["qwen3_5_text"] | shape, 7), recorded("mtp")

    def first_logits(expanded):
        model = q.make_quantized_model(
            tmp_path / str(expanded),
            QUANTIZED_MTP[format],
            expanded=expanded,
            edit=lambda tensors: tensors.update(own),
            **shape,
        )
        return head_logits("mtp", model, tier, expected["seed"])[0]

    assert np.abs(first_logits(False) - first_logits(True)).max() < 2 * expected["error"]


def counts_of(server, seed):
    """Every guess needs entries that were made from the prompt."""
    whole = sentence(seed, 2 * BLOCK + 3 + PERIOD)
    before = totals(server.wait_idle())
    reply = server.generate(whole[:-PERIOD], max_tokens=PERIOD, temperature=0)
    assert reply["token_ids"] == whole[-PERIOD:]
    drafted, accepted = np.subtract(totals(server.wait_idle()), before)
    print(f"{accepted} of {drafted} drafts, {reply['usage']['cached_tokens']} tokens cached")
    assert drafted >= 10 and accepted >= 0.4 * drafted
    return reply["usage"]["cached_tokens"], drafted, accepted


@pytest.fixture(scope="module", params=["eagle3", "mtp"])
def trained(request, tmp_path_factory):
    """A model and its `speculation` settings, which leave the method to `auto`."""
    folder = tmp_path_factory.mktemp("trained")
    if request.param == "mtp":
        return request.param, make_trained(folder, "qwen3_5"), THREE
    settings = THREE | {"model": str(make_trained(folder, "eagle3"))}
    return request.param, make_trained(folder, "llama"), settings


def test_a_trained_head_is_as_good_after_a_cache_hit_and_the_host_tier(trained):
    method, model, speculation = trained
    blocks = 128 if method == "mtp" else 32  # a recurrent state takes 35
    cache = {"block_tokens": BLOCK, "blocks": blocks, "host_gib": 0.02}
    config = {"cache": cache, "speculation": speculation, **ONE_THREAD}
    with serve(model, (1, 1), **config) as server:
        cold = counts_of(server, 0)
        counts_of(server, 0)  # a recurrent model now keeps its state where the two prompts part
        assert counts_of(server, 0) == (2 * BLOCK, *cold[1:])
        for seed in range(1, 16):
            server.generate(sentence(seed, 4 * BLOCK), max_tokens=1)
        assert counts_of(server, 0) == (2 * BLOCK, *cold[1:])
        assert server.status()["workers"][0]["speculation"]["method"] == method
        assert restored_blocks(server) > 0


def restored_blocks(server):
    lines = server.get("/metrics").body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if "restored" in line and line[0] != "#")


def test_a_trained_head_is_accepted_after_a_migration_between_unlike_layouts(trained):
    _, model, speculation = trained
    config = {"cache": {"block_tokens": BLOCK}, "speculation": speculation, **ONE_THREAD}
    with serve(model, (1, 2), (2, 1), **config) as server:
        counts_of(server, 0)
        assert server.status()["migration"]["requests"] == 1


def test_a_model_that_drafts_for_itself_is_never_wrong(tmp_path):
    """So it draws as the model does, and its cache is whole wherever a sequence goes."""
    model = make_tiny_model(tmp_path, model_type="gpt_oss")
    cache = {"block_tokens": BLOCK, "blocks": 12, "host_gib": 0.002, "dtype": "fp8"}
    config = {"workers": workers("prefill", "decode"), "cache": cache, "batch": {"rows": 24}}
    speculation = {"model": str(model), "min_drafts": 2, "max_drafts": 4}
    with Server(model, config | PATIENT | {"speculation": speculation}) as server:
        asked = mixed_bodies(12, 60, 70, long_every=1)
        replies = all_at_once(server, asked)
        crowd(server, asked, replies)
        turns = zip(asked[:4], replies, strict=False)
        one_by_one(server, [f | {"prompt": f["prompt"] + r["token_ids"]} for f, r in turns])
        status = server.wait_idle()
    drafted, accepted = totals(status)
    assert accepted == drafted > 300
    assert restarts(status) == 0


def serve_with_a_window(folder, tier, drafter):
    """Every layer of the model has the window, so the drafter's pages are given back too."""
    model = make_tiny_model(folder, model_type="mistral", sliding_window=BLOCK + 4)
    config = server_config(tier, ["both"], blocks=32)
    config["cache"]["block_tokens"] = BLOCK
    return Server(model, config | {"speculation": THREE | {"model": str(drafter)}})


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
def test_a_drafter_reads_no_page_before_the_models_window(tmp_path, tier):
    """After a cache hit, a table names the pool's first page for the blocks that were skipped."""
    spoiler = 250

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][spoiler] = np.inf

    drafter = make_tiny_model(tmp_path / "draft", edit=spoil)
    prompt = sentence(0, 7 * BLOCK + 2)
    with serve_with_a_window(tmp_path / "model", tier, drafter) as server:
        server.generate([spoiler] * (2 * BLOCK), max_tokens=1)
        server.generate(prompt, max_tokens=1)
        reply = server.generate(prompt, max_tokens=10, logit_bias={"101": 100})
        drafted, accepted = totals(server.wait_idle())
    assert reply["usage"]["cached_tokens"] == 7 * BLOCK
    assert accepted == drafted > 0


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
def test_a_gpu_refuses_a_window_over_a_drafters_two_sizes_of_heads(tmp_path, tier):
    drafter = make_tiny_model(tmp_path / "draft", model_type="gemma4_text")
    with pytest.raises(AssertionError, match="heads of two sizes"):
        serve_with_a_window(tmp_path / "model", tier, drafter)


@pytest.mark.parametrize("method", ["draft", "eagle3", "mtp"])
def test_windows_experts_and_recurrent_layers_change_no_token(tmp_path, method):
    if method == "mtp":
        model, settings = make_model_with_mtp(tmp_path, "qwen3_5_moe_text"), {"method": "mtp"}
    else:
        model = make_tiny_model(tmp_path / "model", model_type="mistral", sliding_window=20)
        drafter = make_eagle3(tmp_path / "head", **{TAPS_KEY: [0, 1]})
        if method == "draft":
            drafter = make_tiny_model(tmp_path / "draft", model_type="gemma4_text", vocab_size=328)
        settings = {"model": str(drafter)}
    narrow = {"logit_bias": {"101": 18, "102": 14}}  # so that a random drafter is often right
    asked = [body(seed, 10 + 5 * seed, 40, **narrow) for seed in range(6)]
    asked.append(body(7, 20, 40, allowed_token_ids=[101, 102]))
    config = {"workers": workers("both"), "cache": {"block_tokens": BLOCK}, "quantization": "fp8"}
    with Server(model, config) as server:
        expected = one_by_one(server, asked)
    roles = ["both"] if method == "mtp" else ["prefill", "decode"]  # drafts beside prompts, too
    config |= {"workers": workers(*roles), "speculation": settings | {"min_drafts": 5}}
    config["batch"] = {"rows": 24}
    with Server(model, config) as server:
        assert all_at_once(server, asked) == expected
        drafted, accepted = totals(server.wait_idle())
    print(f"{accepted} of {drafted} drafts")
    assert 20 < accepted < drafted


def other_tokenizer(folder):
    folder = make_tiny_model(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append({"id": TOKENIZER_SIZE, "content": "<new>", "special": True})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def head(layer=None, edit=None, **settings):
    return lambda folder: make_eagle3(folder, layer=layer, edit=edit, **{TAPS_KEY: [0]} | settings)


def stray_token(tensors):
    tensors["d2t"].array[5] = 315


MISFITS = [
    (other_tokenizer, [], "tokenizer differs from the model's"),
    (lambda folder: make_tiny_model(folder, model_type="qwen3_5_text"), [], "recurrent layers"),
    (lambda folder: make_tiny_model(folder, model_type="gpt2"), [], "max_context to 2176"),
    (make_tiny_model, ["--speculation", "eagle3"], "holds no EAGLE-3 head"),
    (head({"hidden_size": 64}), [], "hidden size of 64, but the model's is 128"),
    (head({"vocab_size": 328}), [], "vocab_size is 328, but the model's is 320"),
    (head({"num_hidden_layers": 2}), [], "only a head of one layer"),
    (head(**{TAPS_KEY: [1, 17]}), [], "enters layer 17, but the model has 2"),
    (head(edit=stray_token, draft_vocab_size=16), [], "d2t[5] is 315"),
    (head(edit=lambda tensors: tensors.pop("fc.weight")), [], "lack fc.weight"),
    (None, ["--speculation", "mtp"], "this is a llama model"),
]


@pytest.mark.parametrize(("make", "flags", "words"), MISFITS, ids=[each[2] for each in MISFITS])
def test_a_drafter_that_does_not_fit_is_refused_by_name(tiny_model, tmp_path, make, flags, words):
    flags = [*flags, "--draft-model", make(tmp_path)] if make else flags
    refused = run_stserve(tiny_model, "--device", "cpu", "--both", "1", "--port", "0", *flags)
    assert refused.returncode != 0
    assert words in refused.stderr


def test_a_checkpoint_that_has_lost_its_mtp_head_drafts_with_ngrams(tmp_path):
    model = make_tiny_model(tmp_path, model_type="qwen3_5_text", mtp_num_hidden_layers=1)
    with Server(model, {"workers": workers("both"), "speculation": {}}) as server:
        assert server.status()["workers"][0]["speculation"]["method"] == "ngram"
    refused = run_stserve(model, "--device", "cpu", "--port", "0", "--speculation", "mtp")
    assert "no MTP head" in refused.stderr


def test_a_head_comes_from_the_hub_and_a_joining_worker_must_have_the_same(
    tiny_model,
    hub,  # noqa: F811
    tmp_path,
):
    hub.files = contents(head()(tmp_path / "head"))
    other = head(edit=lambda tensors: tensors["fc.weight"].fill(0))(tmp_path / "other")
    secret = write_secret(tmp_path)
    with front(tiny_model, secret, workers=workers("both"), speculation={"model": NAME}) as server:
        address = cluster_address(server)
        with Agent(address, secret, "--set", f"speculation.model={other}") as agent:
            assert "the draft model's weights" in agent.refusal()
        with Agent(address, secret, "--set", "speculation.method=off") as agent:
            assert "the drafter is none on the joining worker, but eagle3" in agent.refusal()
        with Agent(address, secret, "--name", "same"):
            assert wait_state(server, "same")["speculation"]["method"] == "eagle3"
