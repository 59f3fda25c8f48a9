"""Times stserve from start to ready, on 16 GB of safetensors that are in the page cache."""

import json
import math
import random
import statistics
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import shape
from load import BenchError

STARTS = 3
NOISE_VALUES = 1 << 24


def tensors() -> Iterator[tuple[str, list[int]]]:
    sizes = shape.DIMENSIONS
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    kv = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [kv, hidden],
        "self_attn.v_proj": [kv, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    yield "model.embed_tokens", [sizes["vocab_size"], hidden]
    for index in range(sizes["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", size) for name, size in layer.items())
    yield "model.norm", [hidden]
    yield "lm_head", [sizes["vocab_size"], hidden]


def write_weights(path: Path) -> None:
    """Random bf16 values of either sign, between 1/128 and 1/32 in size."""
    header, end = {}, 0
    for name, size in tensors():
        begin, end = end, end + 2 * math.prod(size)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": size, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    noise = bytearray(random.randbytes(2 * NOISE_VALUES))
    noise[1::2] = noise[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for done in range(0, end, len(noise)):
            file.write(memoryview(noise)[: end - done])


def start_s(stserve: Path, model: Path) -> float:
    command = [str(stserve), "--model", str(model), "--device", "cuda", "--devices", "0"]
    began = time.monotonic()
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        ready = process.stdout.readline().startswith("listening on")
        taken = time.monotonic() - began
        process.terminate()
    if not ready:
        raise BenchError("stserve did not start; its log is above")
    return taken


def median_start_s(stserve: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        model = shape.write(Path(scratch))
        write_weights(model / "model.safetensors")
        return statistics.median(start_s(stserve, model) for _ in range(STARTS))
