"""Writes a small, seeded, random Llama in Hugging Face's format, with numpy alone.

Token ids 0 to 255 are the bytes themselves, then come the merges, then the special tokens. The
output layer is wider than the tokenizer.
"""

import json
import struct
from pathlib import Path

import numpy as np

# Each word is merged from left to right.
WORDS = [" the", " and", " of", " to", " is", " cat", "ing", "er", "on", "one", " two", " three"]
SPECIAL_TOKENS = ["<|begin|>", "<|end|>", "<|turn|>"]
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


def _vocabulary():
    hidden = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    letters = [chr(256 + hidden.index(b)) if b in hidden else chr(b) for b in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    merges = []
    for word in WORDS:
        spelled = "".join(letters[byte] for byte in word.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in vocabulary:
                vocabulary[spelled[:end]] = len(vocabulary)
                merges.append([spelled[: end - 1], spelled[end - 1]])
    return vocabulary, merges


VOCABULARY, MERGES = _vocabulary()
BOS_TOKEN, EOS_TOKEN = len(VOCABULARY), len(VOCABULARY) + 1
TOKENIZER_SIZE = len(VOCABULARY) + len(SPECIAL_TOKENS)

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 320,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS_TOKEN,
    "eos_token_id": EOS_TOKEN,
}


def tokenizer_json():
    """A byte-level tokenizer laid out as Llama 3's: it puts BOS before every text."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    split = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated"}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    bos = SPECIAL_TOKENS[0]
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": BOS_TOKEN + index, "content": content, **flags, "special": True}
            for index, content in enumerate(SPECIAL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{**split, "invert": False}, {**byte_level, "use_regex": False}],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {bos: {"id": bos, "ids": [BOS_TOKEN], "tokens": [bos]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": dict(VOCABULARY), "merges": list(MERGES)},
    }


def random_weights(config, seed):
    """Every tensor by name. Attention and the output are sharp enough for a mistake to show."""
    generator = np.random.RandomState(seed)  # its stream is the same in every numpy
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    query, kv = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    tensors = {}

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        tensors[f"{name}.weight"] = generator.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = generator.normal(0, 0.3, outputs)

    def norm(name):
        tensors[f"{name}.weight"] = generator.uniform(0.5, 1.5, hidden)

    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    linear("model.embed_tokens", config["vocab_size"], hidden, gain=3.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", query, hidden, attention_bias, gain=2.0)
        linear(f"{layer}.self_attn.k_proj", kv, hidden, attention_bias)
        linear(f"{layer}.self_attn.v_proj", kv, hidden, attention_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, query, attention_bias)
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
    norm("model.norm")
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden, gain=3.0)
    return tensors


def _encode(values, dtype):
    if dtype != "bfloat16":
        return np.asarray(values, dtype).tobytes()
    bits = np.asarray(values, "float32").view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16").tobytes()


def write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += _encode(values, dtype)
        header[name] = {
            "dtype": DTYPES[dtype],
            "shape": list(values.shape),
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def _write_shards(folder, tensors, dtype, shards):
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        held = {name: values for name, values in tensors.items() if places[name] == file}
        write_safetensors(folder / file, held, dtype)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def make_tiny_model(folder, *, dtype="float16", shards=1, seed=0, edit=None, **overrides):
    """Fills `folder` and returns it as a Path.

    `dtype` is "float16", "bfloat16" or "float32". `edit` may change the dict of tensors before it
    is written. Other keywords replace keys of config.json, and None removes one.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**CONFIG, "torch_dtype": dtype, **overrides}
    config = {key: value for key, value in config.items() if value is not None}
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": SPECIAL_TOKENS[0],
            "eos_token": SPECIAL_TOKENS[1],
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    tensors = random_weights(config, seed)
    if edit:
        edit(tensors)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
    else:
        _write_shards(folder, tensors, dtype, shards)
    return folder
