"""A model folder with Llama-3.1-8B's published dimensions and no weights."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

DIMENSIONS = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **DIMENSIONS,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 128001,
}


def _tokenizer(size: int) -> dict[str, object]:
    """The 256 bytes and then made-up words, so that every token has text to be streamed."""
    moved = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    letters = [chr(256 + moved.index(byte) if byte in moved else byte) for byte in range(256)]
    words = (letters[32] + "".join(w) for w in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.islice(itertools.chain(letters, words), size)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def write(folder: Path, **changes: object) -> Path:
    """`changes` replace entries of config.json."""
    config: dict[str, Any] = CONFIG | changes
    config["eos_token_id"] = min(config["eos_token_id"], config["vocab_size"] - 1)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(config["vocab_size"])))
    return folder
