"""Quantised checkpoints and mixtures of experts: what is refused, and how ranks divide them.

test_accuracy.py holds each format and family against transformers.
"""

import json
import random
import re

import numpy as np
import pytest

import cases
import quantized_model as q
import test_chaos as chaos
from family_cases import GEMMA4_EXPERTS, stack_experts
from harness import Server, wait_until
from probe import Refused, probe
from test_accuracy import DEVICE, allowance, assert_follows, tiny_case
from test_parallel import PAIRS, serve
from tiers import server_config
from tiny_model import Stored, make_tiny_model

UP = "model.layers.1.mlp.up_proj"
STACK = "model.layers.1.mlp.experts.down_proj"
SCALES = {
    "fp8-blocks": f"{UP}.weight_scale_inv",
    "fp8-rows": f"{UP}.weight_scale",
    "awq": f"{UP}.scales",
    "gptq": f"{UP}.scales",
    "nvfp4": f"{UP}.weight_scale",
    "mxfp4": f"{STACK}_scales",
}


def assert_refused(folder, format, damage, words, **changes):
    family = {"model_type": "gpt_oss"} if format == "mxfp4" else {}
    model = q.make_quantized_model(folder, format, damage=damage, **family, **changes)
    with pytest.raises(Refused) as refusal:
        probe("weights", model)
    assert words in str(refusal.value)


@pytest.mark.parametrize("format", SCALES)
def test_a_scale_that_is_missing_misshapen_or_not_finite_is_refused_by_name(tmp_path, format):
    name = SCALES[format]

    def misshape(tensors):
        tensors[name].array = tensors[name].array.repeat(3, -1)

    def spoil(tensors):
        array = tensors[name].array = tensors[name].array.copy()
        array.flat[-1] = 0xFF if array.dtype == "u1" else np.inf

    assert_refused(tmp_path, format, lambda tensors: tensors.pop(name), f"lack {name};")
    assert_refused(tmp_path, format, misshape, f"{name} has the shape")
    assert_refused(tmp_path, format, spoil, f"{name} holds a scale that is not finite")


@pytest.mark.parametrize(
    ("format", "name", "tensor", "words"),
    [
        (
            "nvfp4",
            f"{UP}.weight_scale_2",
            Stored("F32", np.array(np.nan, "f4")),
            "holds a scale that",
        ),
        (
            "gptq",
            f"{UP}.g_idx",
            Stored("I32", np.ones(128, "i4")),
            "does not put 128 inputs in each",
        ),
        (
            "awq",
            f"{UP}.qzeros",
            Stored("F32", np.ones((1, 32), "f4")),
            "is of type F32, but must be I32",
        ),
        ("nvfp4", f"{UP}.pre_quant_scale", np.ones(128), "scales the layer's inputs"),
        ("fp8-rows", "model.layers.0.self_attn.k_scale", np.array([np.inf]), "is inf"),
    ],
)
def test_other_damage_is_refused_by_name(tmp_path, format, name, tensor, words):
    assert_refused(
        tmp_path, format, lambda tensors: tensors.update({name: tensor}), f"{name} {words}"
    )


@pytest.mark.parametrize("format", ["fp8-rows", "awq"])
def test_quantised_tensors_need_a_config_that_declares_them(tmp_path, format):
    assert_refused(tmp_path, q.Format(q.FORMATS[format].writers), None, "is quantised, but")


def assert_accurate(folder, name, layouts):
    model, expected, theirs = tiny_case(folder, name)
    with serve(model, *layouts) as server:
        tier = server.status()["workers"][0]["backend"]
        status = assert_follows(server, expected, *allowance(name, tier, theirs))
    assert status["migration"]["requests"] >= len(expected) * (len(layouts) - 1)
    return status


@pytest.mark.parametrize("pair", PAIRS)
def test_a_model_with_experts_gives_its_tokens_across_layouts(tmp_path, pair):
    assert_accurate(tmp_path, "gpt_oss", PAIRS[pair])


@pytest.mark.parametrize(
    ("name", "pair"), [("qwen3_5_moe-wide", "pp2-tp2"), ("gemma4-wide", "tp2-tp1")]
)
def test_states_and_windows_give_transformers_tokens_after_a_migration(tmp_path, name, pair):
    """test_cache_groups.py holds them to every bit, which only the CPU can do."""
    status = assert_accurate(tmp_path, name, PAIRS[pair])
    assert status["migration"]["transport"] == ("socket" if DEVICE == "cpu" else "nccl")
    assert status["migration"]["blocks"] > 0


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen2_moe", (4, 1)),
        ("granitemoe", (2, 2)),
        ("gemma3_text", (2, 2)),
        ("gpt_oss-mxfp4", (2, 1)),
        ("ragged-blocks-fp8", (2, 1)),
        ("biased-rows-fp8", (4, 1)),
        ("awq-int4", (2, 1)),
        ("gptq-v2-one-group-int4", (2, 1)),
        ("gptq-act-order-int4", (1, 2)),
        ("modelopt-mixed", (2, 1)),
        ("qwen3_next", (4, 1)),
        ("qwen3_5_moe", (2, 2)),
        ("qwen3_next-blocks-fp8", (2, 1)),
        ("qwen3_5_moe-mixed", (2, 1)),
        ("gemma4-experts", (2, 3)),
        ("gemma4-experts-nvfp4", (4, 1)),
        ("gemma4-stacked-int4", (2, 1)),
        ("qwen3_5_moe-wide-stacked-mixed", (2, 2)),
    ],
)
def test_ranks_divide_experts_and_groups(tmp_path, name, layout):
    assert_accurate(tmp_path, name, [layout])


def test_stacked_experts_keep_their_zero_points_and_their_order_of_inputs(tmp_path):
    writer, replies = q.packed_int4(32, act_order=1), []
    config = q.compressed_tensors(
        "pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"
    )
    format = q.Format({q.STACKS: q.stacked(writer), rf"experts.*{q.LAYERS}": writer}, config)
    for edit in [None, stack_experts]:
        model = q.make_quantized_model(
            tmp_path, format, edit=edit, model_type="qwen3_moe", moe_intermediate_size=64
        )
        with Server(model, server_config("cpu", ["both"], blocks=8)) as server:
            reply = server.generate("one two three", max_tokens=24, seed=0, logprobs=0)
        replies.append((reply["token_ids"], reply["logprobs"]))
    assert replies[0] == replies[1] and len(set(replies[0][0])) > 1


def test_gemma_gives_the_same_bits_with_its_experts_under_moe(tmp_path):
    """The settings name the experts too, as the only modules that are quantised."""
    replies = []
    for scope in [".experts.", ".moe.experts."]:

        def rename(tensors, scope=scope):
            for name in list(tensors):
                tensors[name.replace(".experts.", scope)] = tensors.pop(name)

        config = q.compressed_tensors("pack-quantized", num_bits=4, group_size=32)
        config["config_groups"]["group_0"]["targets"] = [rf"re:.*\d{re.escape(scope)}.*"]
        format = q.Format({rf"experts.*{q.LAYERS}": q.symmetric_int4(32)}, config)
        sizes = GEMMA4_EXPERTS | {"moe_intermediate_size": 96}
        model = q.make_quantized_model(
            tmp_path, format, damage=rename, model_type="gemma4", **sizes
        )
        with Server(model, server_config("cpu", ["both"], blocks=8)) as server:
            reply = server.generate("one two three", max_tokens=24, seed=0, logprobs=0)
            assert "has no place for" not in server.log()
        replies.append((reply["token_ids"], reply["logprobs"]))
    assert replies[0] == replies[1] and len(set(replies[0][0])) > 1


@pytest.mark.parametrize("name", ["qwen3_next-wide", "gemma4-experts"])
def test_ranks_divide_one_dummy_model_between_them(tmp_path, name):
    model, replies = cases.make_case(tmp_path, name), []
    (model / "model.safetensors").unlink()
    for layout in [(1, 1), (2, 1)]:
        with serve(model, layout, dummy_weights=True) as server:
            replies.append(server.generate(list(range(70)), max_tokens=1, logprobs=5))
    whole, divided = ([top["logprob"] for top in reply["top_logprobs"][0]] for reply in replies)
    assert divided == pytest.approx(whole, abs=0.02) and whole[0] - whole[-1] > 0.1


def experts_counted(server):
    server.wait_idle()
    page = server.get("/metrics").body.decode()
    names = ["expert_layer_runs", "experts_read"]
    return np.array(
        [float(re.search(rf"^stserve_{n}_total\S* (.+)$", page, re.M)[1]) for n in names]
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_dummy_routers_spread_tokens_as_uniform_routing_does(tmp_path, family):
    """The rows follow one context, so they are likelier than a batch's to choose alike."""
    count, chosen, rows, layers = 128, 8, 32, 24
    model = make_tiny_model(tmp_path, model_type=family)
    config = json.loads((model / "config.json").read_text())
    config |= {"num_experts": count, "num_local_experts": count, "num_experts_per_tok": chosen}
    config |= {"intermediate_size": 8, "moe_intermediate_size": 8, "num_hidden_layers": layers}
    (model / "config.json").write_text(json.dumps(config))
    prompt = random.Random(0).sample(range(256), 128 + rows)
    settings = server_config("cpu", ["both"], blocks=8) | {
        "dummy_weights": True,
        "batch": {"rows": 64},
    }
    with Server(model, settings) as server:
        server.generate(prompt[: -rows + 1], max_tokens=1)
        before = experts_counted(server)
        server.generate(prompt, max_tokens=1)
        wait_until(lambda: experts_counted(server)[0] > before[0], what="the worker's report")
        runs, read = experts_counted(server) - before
    assert runs == layers
    uniform = count * (1 - (1 - chosen / count) ** rows)
    assert (read - chosen) / (layers - 1) == pytest.approx(uniform, rel=0.1)  # the last has one row


def test_no_token_is_lost_in_chaos_with_experts_in_fp8_and_an_fp8_cache(tmp_path, monkeypatch):
    model = q.make_quantized_model(tmp_path, "fp8-blocks", model_type="qwen3_moe")
    for config in [chaos.ALONE, chaos.CLUSTER]:
        monkeypatch.setitem(config, "cache", config["cache"] | {"dtype": "fp8"})
    with Server(model, chaos.ALONE) as server:
        alone = [(body, server.generate(**body)["token_ids"]) for body in chaos.make_bodies()]
    chaos.test_no_token_is_lost_as_workers_are_killed_and_frozen(
        model, alone, lambda _: chaos.CLUSTER
    )
