"""The models and prompts for which expected/ holds transformers' results."""

import json
from pathlib import Path

import numpy as np

from tiny_model import make_tiny_model

EXPECTED = Path(__file__).resolve().parent / "expected"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"


def _drop_prefix(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.").removeprefix("transformer.")] = tensors.pop(name)


# Arguments of make_tiny_model. Each differs from the first in several ways that cannot cancel.
TINY_MODELS = {
    "plain": {},
    "llama3-sharded": {
        "dtype": "bfloat16",
        "shards": 3,
        "head_dim": 128,
        "num_key_value_heads": 1,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3, TRAINED: 256},
    },
    "yarn-biases-fp32": {
        "dtype": "float32",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_theta": None,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, TRAINED: 1024},
    },
    "linear-tied-bare": {
        "edit": _drop_prefix,
        "tie_word_embeddings": True,
        "hidden_size": 192,
        "num_attention_heads": 3,
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": None,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
}
# The same for the other families. Between them they have every size of head that CUDA runs.
FAMILY_MODELS = {
    "mistral": {"model_type": "mistral", "sliding_window": 50},
    "qwen2": {
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 12,
        "max_window_layers": 1,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": None,
        "sliding_window": 20,
        "max_window_layers": 0,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4.0, TRAINED: 1024},
    },
    "opt": {"model_type": "opt", "layout": "zip", "shards": 2},
    "opt-350m": {
        "model_type": "opt",
        "layout": "legacy",
        "edit": _drop_prefix,
        "do_layer_norm_before": False,
        "hidden_size": 160,
        "num_attention_heads": 2,
        "word_embed_proj_dim": 96,
    },
    "opt-no-biases": {
        "model_type": "opt",
        "hidden_size": 192,
        "num_attention_heads": 2,
        "activation_function": "gelu",
        "enable_bias": False,
        "layer_norm_elementwise_affine": False,
        "tie_word_embeddings": False,
    },
    "gpt2": {"model_type": "gpt2", "dtype": "float32"},
    "gpt2-bare": {"model_type": "gpt2", "layout": "zip", "edit": _drop_prefix, "n_inner": 200},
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

# Changes to the tiny model's config.json, in which None removes a key.
ROPE_CONFIGS = {
    "no theta": {"rope_theta": None},
    "theta in rope_parameters wins": {"rope_parameters": {"rope_theta": 1e6}},
    "linear by type": {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "rope_type wins": {"rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 2.0}},
    "rope_scaling wins": {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    },
    "llama 3.1": {
        "head_dim": 128,
        "rope_theta": 500000.0,
        "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3, TRAINED: 8192},
    },
    "yarn with defaults": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    "yarn from the two lengths": {"rope_scaling": {"type": "yarn", "factor": None, TRAINED: 512}},
    "yarn with an outer length": {
        TRAINED: 256,
        "rope_scaling": {"type": "yarn", "factor": 4.0, TRAINED: 1024},
    },
    "yarn untruncated": {
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            TRAINED: 512,
            "truncate": False,
            "beta_fast": 16.0,
            "beta_slow": 2.0,
            "attention_factor": 1.5,
        }
    },
    "yarn with mscale": {
        "rope_scaling": {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7}
    },
}


def make_case(folder, name):
    return make_tiny_model(folder, **(TINY_MODELS | FAMILY_MODELS)[name])


def tiny_prompts():
    generator = np.random.RandomState(0)
    return [generator.randint(0, 280, length).tolist() for length in TINY_PROMPT_LENGTHS]


def read_expected(name):
    with (EXPECTED / f"{name}.jsonl").open() as file:
        return [json.loads(line) for line in file]
