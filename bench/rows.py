"""What `make bench` measures, and what an H100 allows for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import measure
import shape
from load import BenchError
from measure import Target

READ_BYTES_PER_S = 3093e9  # measured on an H100
GEMM_OPERATIONS_PER_S = 745e12  # cuBLAS there, on a step of 8,192 rows
THROUGHPUT_SETTINGS = ("slo=false",)
GOODPUT_SETTINGS = (
    f"slo.ttft_ms={measure.TTFT_OBJECTIVE_S * 1e3}",
    f"slo.tpot_ms={measure.TPOT_OBJECTIVE_S * 1e3}",
)


@dataclass
class Row:
    name: str
    title: str
    limit: float | None = None  # for the row's own shape
    peer_suite: str | None = None  # of pytorch_peer.py
    # A row is taken from a server,
    take: Callable[[Target], float] | None = None
    settings: tuple[str, ...] = ()
    other_shape: str | None = None
    # or by bench-kernels.
    task: str | None = None


def _decode(batch: int, limit_ms: float) -> Row:
    take = partial(measure.tpot_ms, batch=batch)
    return Row(f"decode_{batch}x1024", f"TPOT, {batch} x 1,024, ms", limit_ms, "steps", take)


def _prefill(tokens: int, limit_ms: float) -> Row:
    take = partial(measure.ttft_ms, prompt_tokens=tokens)
    return Row(f"prefill_{tokens}", f"TTFT, {tokens:,} tokens, ms", limit_ms, "steps", take)


def _throughput(count: int, tokens: int) -> Row:
    take = partial(measure.tokens_per_s, count=count, prompt_tokens=tokens, output_tokens=128)
    title = f"Output tokens/s, {count:,} x ({tokens:,} in, 128 out)"
    return Row(f"throughput_{tokens}", title, take=take, settings=THROUGHPUT_SETTINGS)


def _sampling_ratio(target: Target) -> float:
    sampled = measure.tpot_ms(target, 128, {"temperature": 0.8, "top_p": 0.95})
    return sampled / measure.tpot_ms(target, 128)


def _other_shape(name: str) -> Row:
    config = shape.CONFIG | shape.OTHERS[name]
    limit_ms = shape.step_bytes(config, measure.CONTEXT) / READ_BYTES_PER_S * 1e3
    take = partial(measure.tpot_ms, batch=1)
    return Row(name, f"TPOT, 1 x 1,024, {name}, ms", limit_ms, take=take, other_shape=name)


def _read_cache_us(tokens: int) -> float:
    return tokens * shape.layer_kv_bytes(shape.CONFIG) / READ_BYTES_PER_S * 1e6


def _decode_attention(batch: int, length: int) -> Row:
    name, title = f"{batch}x{length}", f"Decode attention, {batch} x {length:,}, us"
    limit_us = _read_cache_us(batch * length)
    return Row(f"decode_attention_{name}", title, limit_us, "attention", task=f"attend:{name}")


def _prefill_attention(batch: int, length: int) -> Row:
    name, title = f"{batch}x{length}", f"Prefill attention, {batch} x {length:,}, us"
    limit_us = 2 * batch * length**2 * shape.DIMENSIONS["hidden_size"] / GEMM_OPERATIONS_PER_S * 1e6
    task = f"attend:{name}/{length}"
    return Row(f"prefill_attention_{name}", title, limit_us, "attention", task=task)


STEPS = [
    _decode(1, 4.90),
    _decode(32, 6.24),
    _decode(128, 10.41),
    _decode(256, 15.96),
    _prefill(2048, 45),
    _prefill(8192, 195),
]
STARTUP = Row("startup", "Start to ready, 16 GB in the page cache, s")
SERVER = [
    Row("sampling", "TPOT sampled over greedy, 128 x 1,024", take=_sampling_ratio),
    _throughput(3000, 128),
    _throughput(300, 2048),
    STARTUP,
]
ATTENTION = [
    *(
        _decode_attention(*size)
        for size in ((1, 1024), (1, 32768), (32, 1024), (256, 256), (256, 1024), (32, 8192))
    ),
    Row(
        "decode_attention_ragged",
        "Decode attention, 32,768 and 127 x 256, us",
        _read_cache_us(32768 + 127 * 256),
        task="attend:1x32768+127x256",
    ),
    *(_prefill_attention(*size) for size in ((1, 2048), (8, 1024), (4, 4096), (1, 16384))),
]
SHAPES = [_other_shape(name) for name in shape.OTHERS]


def choose(names: Sequence[str], trace: Path | None, rates: Sequence[float]) -> list[Row]:
    """The rows and groups of these names, each once. There is no goodput row without a trace."""
    server = list(SERVER)
    if trace:
        take = partial(measure.goodput, lengths=measure.read_trace(trace), rates=rates)
        server.append(Row("goodput", "Goodput, requests/s", take=take, settings=GOODPUT_SETTINGS))
    groups = {"steps": STEPS, "server": server, "shapes": SHAPES, "attention": ATTENTION}
    every = [row for group in groups.values() for row in group]
    known = {"all": every, **groups} | {row.name: [row] for row in every}
    for name in names:
        if name not in known:
            raise BenchError(f"no row {name}; use {', '.join(known)}, or goodput with --trace")
    return list({row.name: row for name in names for row in known[name]}.values())
