"""The files that each release wrote or read, in tests/released/, which every later one must open.

Users keep such files, so none of them may be changed to make a test pass.
"""

import json
import shutil

import pytest

from harness import ROOT, Server, run_stctl, run_stserve, workers

RELEASES = sorted((ROOT / "tests/released").iterdir())
OTHER_FILES = {"profile.json", "batch-in.jsonl", "batch-out.jsonl"}
CONFIGS = [
    path for each in RELEASES for path in sorted(each.iterdir()) if path.name not in OTHER_FILES
]
SHAPE_KEYS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "intermediate_size": "intermediate",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocabulary",
}

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_holds(resolved, stated, path="the config"):
    """Whatever a file states is still what it resolves to. A null states nothing."""
    if isinstance(stated, dict):
        for key, value in stated.items():
            assert_holds(resolved[key], value, f"{path}.{key}")
    elif isinstance(stated, list):
        for index, pair in enumerate(zip(resolved, stated, strict=True)):
            assert_holds(*pair, f"{path}[{index}]")
    elif stated is not None:
        assert resolved in (stated, [stated]), path


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_config_means_what_it_states(config):
    result = run_stserve("--check", "--config", config)
    assert (result.returncode, result.stderr) == (0, "")
    lines = [line.partition("//")[0] for line in config.read_text().splitlines()]
    assert_holds(json.loads(result.stdout), json.loads("\n".join(lines)))


@each_release
def test_a_profile_still_predicts_the_steps_that_it_timed(release, tmp_path):
    profile = json.loads((release / "profile.json").read_text())
    sizes = {key: profile["model"][name] for key, name in SHAPE_KEYS.items()}
    config = {"model_type": "llama", "torch_dtype": "float16", **sizes}
    if chosen := profile["model"].get("experts_per_token"):
        config |= {
            "model_type": "mixtral",
            "num_local_experts": profile["model"]["experts"],
            "num_experts_per_tok": chosen,
            "intermediate_size": sizes["intermediate_size"] // chosen,
        }
    if profile["model"].get("quantized_bits") == 8:
        config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = [
        "--profile",
        release / "profile.json",
        "--gpus",
        1,
        "--layout",
        "both:1",
        "--rate",
        0.01,
        "--json",
    ]
    flags += ["--prompt-tokens", 256, "--output-tokens", 4, "--requests", 20]
    result = run_stctl("plan", "--model", tmp_path, *flags, "--ttft-ms", 1000, "--tpot-ms", 100)
    assert result.returncode == 0, result.stderr
    (layout,) = json.loads(result.stdout)["layouts"]
    assert layout["ttft_p90_ms"] == pytest.approx(profile["steps"][0]["ms"], rel=0.3)


@each_release
def test_a_half_finished_batch_is_resumed(release, tiny_model, tmp_path):
    source, kept = release / "batch-in.jsonl", (release / "batch-out.jsonl").read_bytes()
    output = tmp_path / "out.jsonl"
    shutil.copyfile(release / "batch-out.jsonl", output)
    with Server(tiny_model, {"workers": workers("both"), "served_name": "m"}) as server:
        result = run_stctl("batch", source, output, "--url", server.url, "--json")
        expected = server.generate(**json.loads(source.read_text().splitlines()[-1]))
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["answered"], summary["failed"]) == (4, 3, 1)
    assert output.read_bytes().startswith(kept)
    added = json.loads(output.read_bytes().removeprefix(kept))
    assert (added["line"], added["reply"]["token_ids"]) == (4, expected["token_ids"])
