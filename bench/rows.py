"""What `make bench` measures, and what an H100 allows for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import measure
import shape
from load import BenchError
from measure import Target

READ_BYTES_PER_S = 3093e9  # measured on an H100
GEMM_OPERATIONS_PER_S = 745e12  # cuBLAS there, on a step of 8,192 rows
NO_OBJECTIVES = ("slo=false",)
FP8 = ("quantization=fp8", "cache.dtype=fp8")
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
    eagle3: bool = False  # whether a head of the usual shape drafts
    plain: "Row | None" = None  # the same work without speculation
    # or by bench-kernels.
    task: str | None = None
    vllm: float | None = None  # what vLLM 0.26.0 gave on an H100


def _decode(batch: int, limit_ms: float | None, vllm: float | None = None) -> Row:
    take = partial(measure.tpot_ms, batch=batch)
    return Row(
        f"decode_{batch}x1024", f"TPOT, {batch} x 1,024, ms", limit_ms, "steps", take, vllm=vllm
    )


def _prefill(tokens: int, limit_ms: float | None, vllm: float | None = None) -> Row:
    take = partial(measure.ttft_ms, prompt_tokens=tokens, repeats=7 if tokens < 16384 else 3)
    return Row(
        f"prefill_{tokens}", f"TTFT, {tokens:,} tokens, ms", limit_ms, "steps", take, vllm=vllm
    )


def _throughput(count: int, tokens: int, vllm: float) -> Row:
    take = partial(measure.tokens_per_s, count=count, prompt_tokens=tokens, output_tokens=128)
    title = f"Output tokens/s, {count:,} x ({tokens:,} in, 128 out)"
    return Row(f"throughput_{tokens}", title, take=take, vllm=vllm)


def _variant(name: str, rows: Sequence[Row], settings: tuple[str, ...] = ()) -> list[Row]:
    """The rows with these settings, or else for the shape of this name."""
    return [
        replace(
            row,
            name=f"{name}_{row.name}",
            title=f"{name}: {row.title}",
            peer_suite=None,
            settings=settings + row.settings,
            other_shape=name if name in shape.CHANGES else None,
        )
        for row in rows
    ]


def _sampling_ratio(target: Target) -> float:
    sampled = measure.tpot_ms(target, 128, {"temperature": 0.8, "top_p": 0.95})
    return sampled / measure.tpot_ms(target, 128)


def _speculating(plain: Row, method: str, drafts: int = 0) -> Row:
    """With no count of drafts, the worker chooses them."""
    assert plain.take
    counts = [f"speculation.{end}_drafts={drafts}" for end in ("min", "max") if drafts]
    name = f"{method}-{drafts}" if drafts else method
    return replace(
        plain,
        name=f"{name}_{plain.name}",
        title=f"{name}: {plain.title}",
        take=partial(measure.with_wrong_drafts, plain.take),
        settings=(f"speculation.method={method}", *counts),
        eagle3=method == "eagle3",
        plain=plain,
    )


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
    _decode(1, 4.90, 6.24),
    _decode(32, 6.24, 7.88),
    _decode(128, 10.41, 12.8),
    _decode(256, 15.96, 20.0),
    _prefill(2048, 45, 55.3),
    _prefill(8192, 195, 228),
]
STARTUP = Row("startup", "Start to ready, 16 GB in the page cache, s", vllm=71)
THROUGHPUT = [_throughput(3000, 128, 15385), _throughput(300, 2048, 1891)]
SERVER = [
    Row("sampling", "TPOT sampled over greedy, 128 x 1,024", take=_sampling_ratio),
    replace(_prefill(32000, None, 1216), peer_suite=None),
    Row(
        "shared_prefix",
        "TPOT, 128 that share 8,192 tokens, ms",
        5.9,
        take=partial(measure.shared_tpot_ms, batch=128, shared=8192, own=128),
        vllm=28.1,
    ),
    *THROUGHPUT,
    *_variant("no-slo", THROUGHPUT, NO_OBJECTIVES),
    STARTUP,
]
FP8_STEPS = [
    _decode(1, 2.62, 4.26),
    _decode(32, 3.29, 5.50),
    _decode(128, 5.37, 8.87),
    _decode(256, 8.15, 15.9),
    _prefill(2048, 26, 44.0),
    _prefill(8192, 122, 168),
]
QUANTIZED = {
    "fp8": _variant(
        "fp8", [*FP8_STEPS, _throughput(3000, 128, 17526), _throughput(300, 2048, 2800)], FP8
    ),
    "fp8-blocks": _variant("fp8-blocks", [replace(row, vllm=None) for row in FP8_STEPS], FP8[1:]),
    "int4": _variant("int4", [_decode(1, 1.55), _decode(32, 2.89), _prefill(2048, None)]),
}
EXPERTS = [
    *_variant(
        "qwen3-30b-a3b",
        [
            _decode(1, 1.12, 4.30),
            _decode(32, 9.7, 13.8),
            _decode(128, 14.0, 20.1),
            _prefill(2048, None, 76.6),
            _prefill(8192, None, 177),
        ],
    ),
    *_variant("gpt-oss-20b", [_decode(1, 1.21, 2.98), _prefill(8192, None, 130)]),
    *_variant("gpt-oss-120b", [_decode(1, None)]),
]
HYBRIDS = [
    *_variant(
        "qwen3.5-35b-a3b",
        [
            _decode(1, 1.17, 4.16),
            _decode(32, 8.95, 12.6),
            _decode(128, 17.1, 22.6),
            _prefill(2048, None, 135),
            _prefill(8192, None, 161),
            Row("start", "Start to ready, s", take=attrgetter("start_s"), vllm=231),
        ],
    ),
    *_variant("qwen3.5-27b", [_decode(1, 8.81), _decode(32, 12.5), _prefill(8192, None)]),
    *_variant("gemma-4-26b-a4b", [_decode(1, 2.55)]),
]
# A random head is wrong when the model is greedy, and an n-gram when it draws almost at random.
SCATTERED = {"temperature": 2.0}
STEP = Row("step", "Step, 1 x 1,024, ms", take=measure.median_step_ms)
SAMPLED_STEP = Row(
    "sampled_step",
    "Sampled step, 1 x 1,024, ms",
    take=partial(measure.median_step_ms, sampling=SCATTERED),
)
SAMPLED = [
    Row(
        f"sampled_{batch}x1024",
        f"Sampled TPOT, {batch} x 1,024, ms",
        take=partial(measure.tpot_ms, batch=batch, sampling=SCATTERED),
    )
    for batch in (1, 32, 256)
]
NGRAMS = [_speculating(SAMPLED_STEP, "ngram", 4), *(_speculating(row, "ngram") for row in SAMPLED)]
DRAFTERS = [
    _speculating(STEP, "eagle3", 4),
    _speculating(_variant("qwen3.5-27b", [STEP])[0], "mtp", 3),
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


def known(trace: Path | None, rates: Sequence[float]) -> dict[str, list[Row]]:
    """The groups of rows, and each row alone, by name. There is no goodput row without a trace."""
    groups = {"steps": STEPS, "server": SERVER, **QUANTIZED, "experts": EXPERTS}
    groups |= {
        "hybrids": HYBRIDS,
        "ngrams": NGRAMS,
        "drafters": DRAFTERS,
        "shapes": SHAPES,
        "attention": ATTENTION,
    }
    if trace:
        take = partial(measure.goodput, lengths=measure.read_trace(trace), rates=rates)
        goodput = [Row("goodput", "Goodput, requests/s", take=take, settings=GOODPUT_SETTINGS)]
        groups |= {"server": SERVER + goodput, "fp8": groups["fp8"] + _variant("fp8", goodput, FP8)}
    every = [row for group in groups.values() for row in group]
    return {"all": every, **groups} | {row.name: [row] for row in every}


def choose(names: Sequence[str], trace: Path | None, rates: Sequence[float]) -> list[Row]:
    """The rows and groups of these names, each once, and the plain rows to compare with."""
    rows = known(trace, rates)
    for name in names:
        if name not in rows:
            raise BenchError(f"no row {name}; use {', '.join(rows)}, or goodput with --trace")
    chosen = (each for name in names for row in rows[name] for each in (row.plain, row) if each)
    return list({row.name: row for row in chosen}.values())
