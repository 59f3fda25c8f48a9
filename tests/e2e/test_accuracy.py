"""The server's greedy tokens and log-probabilities beside transformers' in fp32, over HTTP.

Our mean and worst errors may each be twice what transformers itself makes in the same 16-bit type.
Where a GPU rounds activations to FP8, they may be 1.5 times those of the same rounding in PyTorch.
A token may differ only where the reference's top two are closer than the worst error allowed.

ST_TEST_DEVICE=cuda runs all of this on the first GPU, on both CUDA tiers.
"""

import json
import math
import os

import numpy as np
import pytest

import cases
from family_cases import EXPERT_MODELS, FAMILY_MODELS, ROPE_CONFIGS, TINY_MODELS
from harness import Server, in_parallel
from probe import probe
from quantized_cases import ALL_QUANTIZED, ON_LOAD_MODELS, weights_of
from tiers import DEVICE_TIERS, server_config
from tiny_model import WITH_VISION, make_tiny_model, read_safetensors, write_safetensors

DEVICE = os.environ.get("ST_TEST_DEVICE", "cpu")
LAYOUTS = {"both": ["both"], "pair": ["prefill", "decode"]}
# transformers' own errors on the stories models, as published with their expected values.
STORIES = {
    "stories-h64": {"mean": 0.0015, "worst": 0.017},
    "stories-h128": {"mean": 0.011, "worst": 0.074},
}

each_setup = pytest.mark.parametrize(
    ("tier", "layout"), [(tier, layout) for tier in DEVICE_TIERS[DEVICE] for layout in LAYOUTS]
)


def logprob_of(server, tokens):
    """Of the last one. A mask does not change log-probabilities."""
    reply = server.generate(tokens[:-1], max_tokens=1, allowed_token_ids=tokens[-1:], logprobs=0)
    return reply["logprobs"][0]


def follow(server, case, worst):
    """Returns our error on each expected token. After a near tie that we settle the other way, it
    goes on from the reference's choice, so that no token is left unchecked."""
    expected, errors = case["token_ids"], []
    while (done := len(errors)) < len(expected):
        as_text = done == 0 and "prompt" in case
        prompt = case["prompt"] if as_text else case["prompt_ids"] + expected[:done]
        reply = server.generate(
            prompt, max_tokens=len(expected) - done, temperature=0, ignore_eos=True, logprobs=20
        )
        assert reply["usage"]["prompt_tokens"] == len(case["prompt_ids"]) + done
        assert len(reply["token_ids"]) == len(expected) - done
        if as_text and "text" in case and reply["token_ids"] == expected:
            assert reply["text"] == case["text"]
        for index, token in enumerate(reply["token_ids"]):
            at = done + index
            if token == expected[at]:
                errors.append(abs(reply["logprobs"][index] - case["logprobs"][at]))
                continue
            assert case["margins"][at] < worst, f"token {at} is {token}, not {expected[at]}"
            top = {entry["token_id"]: entry["logprob"] for entry in reply["top_logprobs"][index]}
            if expected[at] not in top:
                top[expected[at]] = logprob_of(server, case["prompt_ids"] + expected[: at + 1])
            errors.append(abs(top[expected[at]] - case["logprobs"][at]))
            break
    return errors


def assert_follows(server, expected, theirs, times=2):
    """Returns the server's status afterwards."""
    results = in_parallel(lambda case: follow(server, case, times * theirs["worst"]), expected)
    errors = [error for result in results for error in result]
    for name, ours in {"mean": sum(errors) / len(errors), "worst": max(errors)}.items():
        print(f"{name} error {ours:.5f}; transformers' own {theirs[name]:.5f}")
        assert ours <= times * theirs[name], name
    return server.wait_idle()


def assert_accurate(model, expected, theirs, tier, layout, **config):
    with Server(model, server_config(tier, LAYOUTS[layout], blocks=96) | config) as server:
        status = assert_follows(server, expected, theirs)
    assert [worker["backend"] for worker in status["workers"]] == [tier] * len(LAYOUTS[layout])
    if layout == "pair":
        assert status["migration"]["transport"] == ("socket" if tier == "cpu" else "nccl")
        assert status["migration"]["blocks"] >= len(expected)


def tiny_case(folder, name):
    """The model, its expected results and transformers' own errors."""
    errors, *expected = cases.read_expected(name)
    for case, prompt in zip(expected, cases.tiny_prompts(name), strict=True):
        case.setdefault("prompt_ids", prompt)
    if DEVICE != "cpu" and cases.needs_cpu(name):
        pytest.skip("recurrent heads of this size run on the CPU alone")
    model = cases.make_case(folder, name)
    config = json.loads((model / "config.json").read_text())
    config = config.get("text_config", config)
    saved_as = config.get("dtype") or config["torch_dtype"]
    return model, expected, errors["fp16" if saved_as == "float16" else "bf16"]


def allowance(name, tier, theirs):
    """transformers' errors, and how many times as large ours may be."""
    with_fp8_activations = cases.read_expected(name)[0].get("fp8")
    return (
        (with_fp8_activations, 1.5) if with_fp8_activations and tier == "cuda-sm90" else (theirs, 2)
    )


def assert_tiny_accurate(folder, name, tier, layout):
    assert_accurate(*tiny_case(folder, name), tier, layout)


@each_setup
@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_models_agree_with_transformers(tmp_path, name, tier, layout):
    assert_tiny_accurate(tmp_path, name, tier, layout)


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
@pytest.mark.parametrize("name", FAMILY_MODELS | EXPERT_MODELS)
def test_each_family_agrees_with_transformers(tmp_path, name, tier):
    assert_tiny_accurate(tmp_path, name, tier, "both")


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_as_published_leaves_its_vision_tower_out(tmp_path, prefix, tier):
    model, expected, theirs = tiny_case(tmp_path, "gemma3_text")
    tensors = {"vision_tower.vision_model.post_layernorm.weight": np.ones(8)}
    head = prefix.removesuffix("model.") if prefix.startswith("language") else ""
    for name, tensor in read_safetensors(model / "model.safetensors").items():
        tensors[head + name if "lm_head" in name else prefix + name.removeprefix("model.")] = tensor
    write_safetensors(model / "model.safetensors", tensors, "float16")
    text = json.loads((model / "config.json").read_text())
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": text["torch_dtype"]}
    (model / "config.json").write_text(json.dumps(config))
    with Server(model, server_config(tier, ["both"], blocks=96)) as server:
        assert_follows(server, expected, theirs)
        assert "has no place for" not in server.log()


@pytest.mark.skipif(DEVICE != "cpu", reason="it does not depend on the device")
@pytest.mark.parametrize("family", WITH_VISION)
def test_a_model_gives_the_same_bits_as_published_and_for_text_alone(tmp_path, family):
    replies = []
    for model_type in [family, f"{family}_text"]:
        model = make_tiny_model(tmp_path / model_type, model_type=model_type)
        with Server(model, server_config("cpu", ["both"], blocks=8)) as server:
            reply = server.generate("one two three", max_tokens=24, seed=0, logprobs=0)
            assert "has no place for" not in server.log()
        replies.append((reply["token_ids"], reply["logprobs"]))
    assert replies[0] == replies[1] and len(set(replies[0][0])) > 1


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
@pytest.mark.parametrize("name", ALL_QUANTIZED)
def test_each_format_agrees_with_transformers_on_the_same_values(tmp_path, name, tier):
    model, expected, theirs = tiny_case(tmp_path, name)
    config = server_config(tier, ["both"], blocks=32)
    if name in ON_LOAD_MODELS:
        config["quantization"] = "fp8"
    with Server(model, config) as server:
        status = assert_follows(server, expected, *allowance(name, tier, theirs))
        assert status["workers"][0]["weights"] == weights_of(name)
        assert "has no place for" not in server.log()


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_real_gpt2_agrees_with_transformers(gpt2_model, tier, dtype):
    errors, *expected = cases.read_expected("real-gpt2")
    assert_accurate(gpt2_model, expected, errors[dtype], tier, "both", dtype=dtype)


@each_setup
@pytest.mark.parametrize("name", STORIES)
def test_stories_models_agree_with_transformers(test_data, name, tier, layout):
    model = test_data / "models" / name
    expected = [json.loads(line) for line in (model / "expected.jsonl").read_text().splitlines()]
    assert_accurate(model, expected, STORIES[name], tier, layout)


@each_setup
def test_the_default_model_agrees_with_transformers(default_model, tier, layout):
    errors, *expected = cases.read_expected("default-model")
    dtype = "bf16" if layout == "pair" else "fp16"  # its own type, and the stricter test
    assert_accurate(default_model, expected, errors[dtype], tier, layout, dtype=dtype)


@pytest.mark.parametrize("tier", DEVICE_TIERS[DEVICE])
def test_dummy_weights_keep_a_usual_size_through_32_layers_in_fp16(tmp_path, tier):
    model = make_tiny_model(tmp_path, num_hidden_layers=32, mlp_bias=True)
    (model / "model.safetensors").unlink()
    config = server_config(tier, ["both"], blocks=8) | {"dummy_weights": True}
    with Server(model, config) as server:
        reply = server.generate("one two three", max_tokens=32, seed=0, ignore_eos=True, logprobs=1)
    # Zeros would give a flat distribution, and an overflow a spike or no answer.
    assert all(math.log(4 / 320) < top[0]["logprob"] < -0.001 for top in reply["top_logprobs"])
    assert len(set(reply["token_ids"])) > 8


@pytest.mark.skipif(DEVICE != "cpu", reason="it does not depend on the device")
@pytest.mark.parametrize("name", ROPE_CONFIGS)
def test_each_way_to_write_rope_gives_the_frequencies_of_transformers(tmp_path, name):
    (expected,) = [line for line in cases.read_expected("rope") if line["name"] == name]
    (ours,) = probe("config", make_tiny_model(tmp_path, **ROPE_CONFIGS[name]))
    assert ours["weight_bytes"] == expected["weight_bytes"]
    for key in ["rope_frequencies", "rope_magnitude"]:
        assert ours[key] == pytest.approx(expected[key], rel=5e-7, abs=0)  # 4 units of fp32
