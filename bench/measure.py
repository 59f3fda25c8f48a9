"""How each figure is taken from a running server."""

import contextlib
import csv
import itertools
import random
import statistics
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import load
import servers
from load import BenchError, Request, Result

CONTEXT = 1024  # the mean context over which TPOT is taken
WINDOW_STEPS = 96
TTFT_REPEATS = 7
TTFT_OBJECTIVE_S, TPOT_OBJECTIVE_S, LONGEST_WAIT_S, ATTAINMENT = 0.5, 0.025, 10, 0.9
GOODPUT_REQUESTS, GOODPUT_SEEDS = 1000, (1, 2, 3)


@dataclass
class Target:
    address: load.Address
    vocabulary: int
    counts_experts: bool = False
    start_s: float = 0  # how long the server took to be ready
    experts_read: float | None = None  # by a layer in a step, on average, during the last figure
    generator: random.Random = field(default_factory=lambda: random.Random(0))

    def prompt(self, length: int) -> list[int]:
        """Random ids, so that no two prompts share a block. Special tokens are at the top."""
        return self.generator.choices(range(self.vocabulary * 7 // 8), k=length)


def window(
    results: Sequence[Result], prompt_tokens: int, context: int = CONTEXT
) -> tuple[float, float] | None:
    """When the WINDOW_STEPS steps whose mean context is `context` begin and end.

    It is None unless every sequence was decoding throughout the window.
    """
    arrivals = sorted(at for result in results for at in result.token_times_s)
    first = (context - WINDOW_STEPS // 2 - prompt_tokens) * len(results)
    last = first + WINDOW_STEPS * len(results)
    if len(arrivals) < last:
        return None
    begin, end = arrivals[first - 1], arrivals[last - 1]
    for result in results:
        before, through = (bisect_right(result.token_times_s, at) for at in (begin, end))
        if before < 2 or through - before < 0.9 * WINDOW_STEPS:
            return None
    return begin, end


Samples = list[
    tuple[float, float, float]
]  # the time, a layer's runs, and the experts that they read


@contextlib.contextmanager
def sampling_experts(target: Target) -> Iterator[Samples]:
    samples: Samples = []
    done = threading.Event()

    def sample() -> None:
        while target.counts_experts and not done.wait(0.04):
            page = servers.fetch(target.address, "/metrics")
            runs, read = (
                servers.metric(page, f"stserve_{name}_total")
                for name in ("expert_layer_runs", "experts_read")
            )
            samples.append((time.monotonic(), runs, read))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def mean_experts(samples: Samples, begin_s: float, end_s: float) -> float | None:
    within = [counts for at, *counts in samples if begin_s <= at <= end_s]
    if not within or within[-1][0] == within[0][0]:
        return None
    return (within[-1][1] - within[0][1]) / (within[-1][0] - within[0][0])


def _decode_ms(
    target: Target,
    prompts: Sequence[list[int]],
    context: int,
    sampling: dict[str, float] | None = None,
) -> float | None:
    requests = [Request(prompt, 2 * CONTEXT) for prompt in prompts]
    needed = (context + WINDOW_STEPS // 2 + 2 - len(prompts[0])) * len(prompts)
    with sampling_experts(target) as samples:
        results = load.run(target.address, requests, hang_up_after=needed, sampling=sampling)
    if not (span := window(results, len(prompts[0]), context)):
        return None
    target.experts_read = mean_experts(samples, *span)
    return (span[1] - span[0]) / WINDOW_STEPS * 1e3


def tpot_ms(target: Target, batch: int, sampling: dict[str, float] | None = None) -> float:
    # Early sequences decode while later ones are prefilled, so a larger batch needs shorter prompts
    # for the last to have begun before the window does. Shorter ones take longer to reach it.
    usual = CONTEXT - WINDOW_STEPS // 2 - 16 - batch * 3 // 2
    for prompt_tokens in (usual, usual // 2, 16):
        prompts = [target.prompt(prompt_tokens) for _ in range(batch)]
        if step_ms := _decode_ms(target, prompts, CONTEXT, sampling):
            return step_ms
    raise BenchError(
        f"{batch} sequences never all decoded together at a context of {CONTEXT}; "
        "the KV pool or batch.sequences is too small"
    )


def shared_tpot_ms(target: Target, batch: int, shared: int, own: int) -> float:
    """The sequences share a cached prefix, and have a mean of `own` tokens after it."""
    prefix = target.prompt(shared)
    load.run(target.address, [Request(prefix + target.prompt(1), 1)])
    prompts = [prefix + target.prompt(8) for _ in range(batch)]
    if step_ms := _decode_ms(target, prompts, shared + own):
        return step_ms
    raise BenchError(f"{batch} sequences with one prefix never all decoded together")


def median_step_ms(target: Target, sampling: dict[str, float] | None = None) -> float:
    """Of one sequence. The median leaves out the steps whose drafts a block's end cuts short."""
    request = Request(target.prompt(CONTEXT - WINDOW_STEPS), 2 * WINDOW_STEPS)
    (result,) = load.run(target.address, [request], sampling=sampling)
    return statistics.median(b - a for a, b in itertools.pairwise(result.token_times_s)) * 1e3


def with_wrong_drafts(take: Callable[[Target], float], target: Target) -> float:
    """A step then makes one token, so a token's time is a step's."""

    names = ["spec_decode_num_accepted_tokens", "generation_tokens"]

    def counts() -> list[float]:
        servers.wait_idle(target.address)
        page = servers.fetch(target.address, "/metrics")
        return [servers.metric(page, f"stserve_{name}_total") for name in names]

    before, figure = counts(), take(target)
    accepted, generated = (after - first for first, after in zip(before, counts(), strict=True))
    if accepted > 0.01 * generated:
        raise BenchError(f"{accepted:.0f} of {generated:.0f} tokens were drafts that were right")
    return figure


def ttft_ms(target: Target, prompt_tokens: int, repeats: int = TTFT_REPEATS) -> float:
    requests = [Request(target.prompt(prompt_tokens), 1) for _ in range(1 + repeats)]
    with sampling_experts(target) as samples:
        results = load.run(target.address, requests, one_at_a_time=True)
    target.experts_read = mean_experts(samples, results[0].start_s, results[-1].token_times_s[-1])
    return statistics.median(result.ttft_s for result in results[1:]) * 1e3  # after a warm-up


def tokens_per_s(target: Target, count: int, prompt_tokens: int, output_tokens: int) -> float:
    requests = [Request(target.prompt(prompt_tokens), output_tokens) for _ in range(count)]
    results = load.run(target.address, requests)
    end = max(result.token_times_s[-1] for result in results)
    return count * output_tokens / (end - results[0].start_s)


def read_trace(path: Path) -> list[tuple[int, int]]:
    """The prompt and output lengths in one of Azure's LLM inference traces."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        try:
            lengths = [(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in rows]
        except (KeyError, TypeError, ValueError) as error:
            raise BenchError(
                f"{path}, line {rows.line_num}: expected whole numbers in comma-separated columns "
                "named ContextTokens and GeneratedTokens"
            ) from error
    if not lengths:
        raise BenchError(f"{path} holds no requests")
    return lengths


def _holds(target: Target, lengths: Sequence[tuple[int, int]], rate: float, seed: int) -> bool:
    generator = random.Random(seed)
    drawn = generator.choices(lengths, k=GOODPUT_REQUESTS)
    starts = itertools.accumulate(generator.expovariate(rate) for _ in drawn)
    requests = [
        Request(target.prompt(prompt_tokens), output_tokens, start)
        for (prompt_tokens, output_tokens), start in zip(drawn, starts, strict=True)
    ]
    results = load.run(target.address, requests)
    met = statistics.mean(
        result.ttft_s <= TTFT_OBJECTIVE_S and result.tpot_s <= TPOT_OBJECTIVE_S
        for result in results
    )
    longest = max(result.ttft_s for result in results)
    print(f"  {rate:g} requests/s, seed {seed}: {met:.1%} met; longest wait {longest:.2f} s")
    return met >= ATTAINMENT and longest <= LONGEST_WAIT_S


def goodput(target: Target, lengths: Sequence[tuple[int, int]], rates: Sequence[float]) -> float:
    """The highest of `rates` that holds the objectives on every seed, or 0 if none does."""
    for rate in sorted(rates, reverse=True):
        if all(_holds(target, lengths, rate, seed) for seed in GOODPUT_SEEDS):
            return rate
    return 0
