"""Every published config is refused by name, or generates tokens with dummy weights.

A model is cut to one period of layers, a few experts and the tiny model's vocabulary. Its widths
are cut too, unless its name matches the regular expression in ST_TEST_REAL_WIDTHS.
"""

import json
import math
import os
import re

import pytest

from harness import Server
from probe import Refused, probe
from test_accuracy import DEVICE
from tiers import DEVICE_TIERS, server_config
from tiny_model import make_tiny_model

# With the layers in a period.
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"], 2),
    **dict.fromkeys(["granite", "gpt_oss", "opt"], 2),
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], 4),
    **dict.fromkeys(["gemma3", "gemma4"], 6),
}
COUNTS = {
    "num_experts": 12,
    "num_local_experts": 8,
    "vocab_size": 320,
    "max_position_embeddings": 4096,
}
WIDTHS = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "ffn_dim", "word_embed_proj_dim"], 256),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["num_key_value_heads", "num_global_key_value_heads"], 2),
    "num_attention_heads": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
REAL_WIDTHS = os.environ.get("ST_TEST_REAL_WIDTHS")


def cut_down(config, layers, limits):
    if "text_config" in config:
        text = {"vocab_size": 320, **config["text_config"]}
        return config | {"text_config": cut_down(text, layers, limits)}
    config = config | {
        key: min(config[key], most) for key, most in limits.items() if config.get(key)
    }
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    return config | {"num_hidden_layers": layers}


def assert_generates(source, config, folder):
    real = REAL_WIDTHS and re.search(REAL_WIDTHS, source.name)
    config = cut_down(config, FAMILIES[config["model_type"]], COUNTS if real else COUNTS | WIDTHS)
    model = make_tiny_model(folder)
    (model / "config.json").write_text(json.dumps(config))
    for file in source.glob("hf_quant_config.json"):
        (model / file.name).write_text(file.read_text())
    settings = server_config(DEVICE_TIERS[DEVICE][0], ["both"], blocks=4) | {
        "dummy_weights": True,
        "batch": {"rows": 16, "sequences": 2},
    }
    with Server(model, settings) as server:
        reply = server.generate("one two", max_tokens=4, seed=0, ignore_eos=True, logprobs=0)
        weights = server.status()["workers"][0]["weights"]
    assert len(reply["logprobs"]) == 4 and all(map(math.isfinite, reply["logprobs"])), source.name
    if re.search("FP8|NVFP4|AWQ|GPTQ|W4A16|gpt-oss", source.name):
        assert weights in ["fp8", "int4", "nvfp4", "mxfp4", "mixed"], source.name


def test_every_published_config_generates_with_dummy_weights_or_is_refused_by_name(
    test_data, tmp_path
):
    served = set()
    for source in sorted((test_data / "model-configs").iterdir()):
        config = json.loads((source / "config.json").read_text())
        three_bits = config.get("quantization_config", {}).get("bits") == 3
        if config["model_type"] not in FAMILIES or three_bits:
            with pytest.raises(
                Refused, match="3-bit" if three_bits else f'"{config["model_type"]}"'
            ):
                probe("config", source)
            continue
        assert probe("config", source)[0]["weight_bytes"] > 0
        assert_generates(source, config, tmp_path / source.name)
        served.add(config["model_type"])
    assert served == set(FAMILIES)
