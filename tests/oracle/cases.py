"""Makes the models and prompts for which expected/ holds transformers' results."""

import json
import shutil
from pathlib import Path

import numpy as np

import quantized_model as q
from family_cases import EXPERT_MODELS, FAMILY_MODELS, TINY_MODELS, stack_experts
from quantized_cases import ALL_QUANTIZED, ON_LOAD, ON_LOAD_MODELS, QUANTIZED_MODELS, TOOL_MODELS
from tiny_model import WITH_VISION, Stored, make_tiny_model, read_safetensors

EXPECTED = Path(__file__).resolve().parent / "expected"
QUANTIZED = EXPECTED.parent / "quantized"

# For `--kv-dtype fp8`: one of the small models, and the scale that its checkpoint is given, if any.
FP8_CACHE_CASES = {
    "plain": ("plain", None),
    "bf16": ("llama3-sharded", None),
    "window": ("mistral", None),
    "scaled": ("plain", 0.007),
}

TINY_PROMPT_LENGTHS = [1, 17, 63, 200, 2100]

DEFAULT_MODEL_PROMPTS = [
    "The capital of France is",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "def fibonacci(n):\n    ",
    "In 1969, the café's 🚀 poster said: " + "the moon is far away, and the sea is near. " * 12,
]

GPT2_PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "In 1969, the café's 🚀 poster said: " + "the moon is far away, and the sea is near. " * 12,
]
REAL_PROMPTS = {"default-model": DEFAULT_MODEL_PROMPTS, "real-gpt2": GPT2_PROMPTS}


def is_from_tool(tensor_name):
    return "_proj." in tensor_name


def _make_from_tool(folder, name):
    def replace(tensors):
        for tensor_name in list(filter(is_from_tool, tensors)):
            del tensors[tensor_name]
        tensors.update(read_safetensors(QUANTIZED / name / "layers.safetensors"))

    folder = make_tiny_model(folder, edit=replace, **TOOL_MODELS[name])
    for file in (QUANTIZED / name).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


def make_case(folder, name):
    if name in TOOL_MODELS:
        return _make_from_tool(folder, name)
    if name in QUANTIZED_MODELS:
        return q.make_quantized_model(folder, **QUANTIZED_MODELS[name])
    return make_tiny_model(
        folder, **(TINY_MODELS | FAMILY_MODELS | EXPERT_MODELS | ON_LOAD_MODELS)[name]
    )


def make_with_kv_scale(folder, name, scale):
    """Under ModelOpt's names."""

    def add(tensors):
        for weight in [key for key in tensors if key.endswith(("k_proj.weight", "v_proj.weight"))]:
            part = weight.removesuffix("_proj.weight")[-1]
            tensors[weight.replace("weight", f"{part}_scale")] = Stored(
                "F32", np.array([scale], "f4")
            )

    return make_tiny_model(folder, edit=add, **TINY_MODELS[name])


def make_reference(folder, name):
    """The model for transformers. It has a quantised one's values in fp32, and no vision tower."""
    if name in TOOL_MODELS:
        return make_case(folder, name)
    arguments = dict((TINY_MODELS | FAMILY_MODELS | EXPERT_MODELS | ALL_QUANTIZED)[name])
    if arguments.get("model_type") in WITH_VISION:
        arguments["model_type"] += "_text"
    if name in ON_LOAD_MODELS:
        arguments["format"] = ON_LOAD
    if "format" not in arguments:
        return make_tiny_model(folder, **arguments)
    # transformers reads Gemma's experts only as stacks.
    if arguments.get("enable_moe_block") and arguments.get("edit") is not stack_experts:
        arguments["damage"] = stack_experts
    return q.make_quantized_model(folder, expanded=True, **arguments)


def needs_cpu(name):
    """CUDA's recurrent kernels take only heads of the published size."""
    return name.startswith(("qwen3_5", "qwen3_next")) and "-wide" not in name


def tiny_prompts(name):
    """Long contexts test attention, which experts and the formats of weights do not change."""
    generator = np.random.RandomState(0)
    lengths = TINY_PROMPT_LENGTHS[: None if name in TINY_MODELS | FAMILY_MODELS else -1]
    return [generator.randint(0, 280, length).tolist() for length in lengths]


def read_expected(name):
    with (EXPECTED / f"{name}.jsonl").open() as file:
        return [json.loads(line) for line in file]
