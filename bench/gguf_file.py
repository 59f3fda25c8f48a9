"""Writes a Llama shape with random 16-bit weights and no tokenizer, in llama.cpp's GGUF format."""

import math
import random
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

VERSION, ALIGNMENT = 3, 32
UINT32, FLOAT32, STRING = 4, 6, 8  # of the header's values
TENSOR_TYPES = {"f32": 0, "f16": 1, "bf16": 30}
# With any low byte, these make values between 1/128 and 1/32 in size.
HIGH_BYTES = {"f16": 0x24, "bf16": 0x3C}


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def _value(value: float | str) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _text(value)
    if isinstance(value, int):
        return struct.pack("<II", UINT32, value)
    return struct.pack("<If", FLOAT32, value)


def _tensors(sizes: Mapping[str, int]) -> Iterator[tuple[str, list[int]]]:
    """The inner dimension comes first. The embedding is also the output matrix."""
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    kv = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {
        "attn_norm": [hidden],
        "attn_q": [hidden, hidden],
        "attn_k": [hidden, kv],
        "attn_v": [hidden, kv],
        "attn_output": [hidden, hidden],
        "ffn_norm": [hidden],
        "ffn_gate": [hidden, inner],
        "ffn_up": [hidden, inner],
        "ffn_down": [inner, hidden],
    }
    yield "token_embd", [hidden, sizes["vocab_size"]]
    for index in range(sizes["num_hidden_layers"]):
        yield from ((f"blk.{index}.{name}", size) for name, size in layer.items())
    yield "output_norm", [hidden]


def _weights(dtype: str, count: int) -> bytes:
    if dtype == "f32":
        return struct.pack("<f", 1) * count
    noise = bytearray(random.randbytes(2 * count))
    signs = bytes(byte & 0x80 | HIGH_BYTES[dtype] for byte in range(256))
    noise[1::2] = noise[1::2].translate(signs)
    return bytes(noise)


def _aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)


def write(path: Path, sizes: Mapping[str, int], dtype: str) -> Path:
    """`sizes` has the names of config.json, and `dtype` is f16 or bf16."""
    values: dict[str, float | str] = {
        "general.architecture": "llama",
        "llama.context_length": sizes["max_position_embeddings"],
        "llama.embedding_length": sizes["hidden_size"],
        "llama.block_count": sizes["num_hidden_layers"],
        "llama.feed_forward_length": sizes["intermediate_size"],
        "llama.attention.head_count": sizes["num_attention_heads"],
        "llama.attention.head_count_kv": sizes["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.vocab_size": sizes["vocab_size"],
        "tokenizer.ggml.model": "none",
    }
    tensors = list(_tensors(sizes))
    header = b"GGUF" + struct.pack("<IQQ", VERSION, len(tensors), len(values))
    header += b"".join(_text(key) + _value(value) for key, value in values.items())
    data = bytearray()
    for name, size in tensors:
        own = dtype if len(size) > 1 else "f32"
        header += _text(f"{name}.weight")
        header += struct.pack(f"<I{len(size)}QIQ", len(size), *size, TENSOR_TYPES[own], len(data))
        data += _aligned(_weights(own, math.prod(size)))
    path.write_bytes(_aligned(header) + data)
    return path
