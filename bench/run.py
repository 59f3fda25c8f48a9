"""Times stserve over HTTP beside compiled PyTorch, on one GPU, with random weights."""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import load
import measure
import shape
from load import BenchError
from measure import Target

Figures = dict[str, dict[str, Any]]
THROUGHPUT_SETTINGS = ("slo=false",)
GOODPUT_SETTINGS = (
    f"slo.ttft_ms={measure.TTFT_OBJECTIVE_S * 1e3}",
    f"slo.tpot_ms={measure.TPOT_OBJECTIVE_S * 1e3}",
)


@dataclass
class Row:
    name: str
    title: str
    take: Callable[[Target], float]
    limit_ms: float | None = None  # what an H100's bandwidth or GEMMs allow; rows that have a peer
    settings: tuple[str, ...] = ()


def _decode_row(batch: int, limit_ms: float) -> Row:
    take = partial(measure.tpot_ms, batch=batch)
    return Row(f"decode_{batch}x1024", f"TPOT, {batch} x 1,024, ms", take, limit_ms)


def _prefill_row(tokens: int, limit_ms: float) -> Row:
    take = partial(measure.ttft_ms, prompt_tokens=tokens)
    return Row(f"prefill_{tokens}", f"TTFT, {tokens:,} tokens, ms", take, limit_ms)


def _throughput_row(count: int, tokens: int) -> Row:
    take = partial(measure.tokens_per_s, count=count, prompt_tokens=tokens, output_tokens=128)
    title = f"Output tokens/s, {count:,} x ({tokens:,} in, 128 out)"
    return Row(f"throughput_{tokens}", title, take, settings=THROUGHPUT_SETTINGS)


def _sampling_ratio(target: Target) -> float:
    sampled = measure.tpot_ms(target, 128, {"temperature": 0.8, "top_p": 0.95})
    return sampled / measure.tpot_ms(target, 128)


STEP_ROWS = [
    _decode_row(1, 4.90),
    _decode_row(32, 6.24),
    _decode_row(128, 10.41),
    _decode_row(256, 15.96),
    _prefill_row(2048, 45),
    _prefill_row(8192, 195),
]
SERVER_ROWS = [
    Row("sampling", "TPOT sampled over greedy, 128 x 1,024", _sampling_ratio),
    _throughput_row(3000, 128),
    _throughput_row(300, 2048),
]


def choose_rows(options: argparse.Namespace) -> list[Row]:
    server_rows = list(SERVER_ROWS)
    if options.trace:
        lengths = measure.read_trace(options.trace)
        take = partial(measure.goodput, lengths=lengths, rates=options.rates)
        server_rows.append(Row("goodput", "Goodput, requests/s", take, settings=GOODPUT_SETTINGS))
    known = {row.name: [row] for row in STEP_ROWS + server_rows}
    known |= {"steps": STEP_ROWS, "server": server_rows, "all": STEP_ROWS + server_rows}
    names = options.rows.split(",")
    for name in names:
        if name not in known:
            raise BenchError(f"no row {name}; use {', '.join(known)}, or goodput with --trace")
    return list({row.name: row for name in names for row in known[name]}.values())


def status(address: load.Address) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address.host}:{address.port}/admin/status", timeout=60) as reply:
        return json.load(reply)


def wait_idle(address: load.Address) -> None:
    deadline = time.monotonic() + 60
    while any(worker["blocks"]["used"] for worker in status(address)["workers"]):
        if time.monotonic() > deadline:
            raise BenchError("the server still holds blocks a minute after its clients left")
        time.sleep(0.02)


@contextlib.contextmanager
def serving(stserve: Path, model: Path, settings: Sequence[str]) -> Iterator[load.Address]:
    command = [str(stserve), "--model", str(model), "--dummy-weights", "--port", "0"]
    command += [word for setting in settings for word in ("--set", setting)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            if not line.startswith("listening on http://"):
                raise BenchError("stserve did not start; its log is above")
            host, _, port = line.strip().removeprefix("listening on http://").rpartition(":")
            yield load.Address(host, int(port), stserve.with_name("stctl").absolute(), process.pid)
        finally:
            process.terminate()


def time_server(options: argparse.Namespace, rows: Sequence[Row], vocabulary: int) -> Figures:
    """A row that fails is recorded as failed, and the others are still taken."""
    figures: Figures = {row.name: {"title": row.title} for row in rows}
    for settings in dict.fromkeys(row.settings for row in rows):
        all_settings = ["device=cuda", *settings, *options.set]
        with serving(options.stserve, options.model, all_settings) as address:
            target = Target(address, vocabulary)
            backend = status(address)["workers"][0]["backend"]
            load.run(address, [load.Request(target.prompt(64), 8)])
            for row in (row for row in rows if row.settings == settings):
                began = time.monotonic()
                figure = figures[row.name]
                figure.update(backend=backend, settings=all_settings)
                try:
                    wait_idle(address)
                    figure["ours"] = round(row.take(target), 3)
                except (BenchError, OSError) as error:
                    figure["error"] = str(error)
                outcome = figure.get("ours", figure.get("error"))
                print(f"{row.name}: {outcome} (took {time.monotonic() - began:.1f} s)")
    return figures


def add_peer(figures: Figures) -> bool:
    print("Timing the peer, which first compiles for about a minute")
    command = [sys.executable, str(Path(__file__).with_name("pytorch_peer.py")), "steps"]
    peer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if peer.returncode:
        print("The peer needs PyTorch with CUDA; install it, or pass --no-peer", file=sys.stderr)
        return False
    for key, peer_ms in json.loads(peer.stdout.splitlines()[-1]).items():
        if figure := figures.get(key.removesuffix("_ms")):
            figure["peer"] = peer_ms
            if "ours" in figure:
                figure["ratio"] = round(figure["ours"] / peer_ms, 3)
    return True


def print_table(figures: Figures) -> None:
    columns = {"ours": "Ours", "peer": "Peer", "limit": "H100 limit", "ratio": "Ours/peer"}
    print(f"\n{'Work':<46}" + "".join(f"{heading:>12}" for heading in columns.values()))
    for figure in figures.values():
        cells = (f"{figure[key]:,.2f}" if key in figure else "-" for key in columns)
        print(f"{figure['title']:<46}" + "".join(f"{cell:>12}" for cell in cells))


def gpu_name(gpu: str) -> str | None:
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(row.name for row in STEP_ROWS + SERVER_ROWS)
    add = parser.add_argument
    add("--stserve", type=Path, default=Path("build/stserve"), help="the program to time")
    add("--model", type=Path, metavar="DIR", help="a model folder (default: Llama-3.1-8B's shape)")
    add("--rows", default="steps", help=f"steps (default), server, all, or of {names}, goodput")
    add("--no-peer", action="store_true", help="time only stserve")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to stserve")
    add("--trace", type=Path, metavar="CSV", help="Azure's conversation trace, for goodput")
    add("--rates", type=float, nargs="+", default=[20, 23], help="requests/s to try for goodput")
    add("--output", type=Path, default=Path("build/bench.json"), help="where the JSON goes")
    options = parser.parse_args()
    if min(options.rates) <= 0:
        parser.error("--rates must be above 0")
    return options


def bench(options: argparse.Namespace) -> bool:
    rows = choose_rows(options)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    model_name = str(options.model or "Llama-3.1-8B shape")
    with tempfile.TemporaryDirectory() as scratch:
        options.model = options.model or shape.write(Path(scratch))
        config = json.loads((options.model / "config.json").read_text())
        figures = time_server(options, rows, config["vocab_size"])
    ok = all("ours" in figure for figure in figures.values())
    # The peer and the limits belong to one shape.
    if shape.DIMENSIONS.items() <= config.items():
        compared = {row.name: row.limit_ms for row in rows if row.limit_ms}
        for name, limit_ms in compared.items():
            figures[name]["limit"] = limit_ms
        if compared and not options.no_peer:
            ok &= add_peer(figures)
    print_table(figures)
    report = {"model": model_name, "gpu": gpu_name(gpu), "rows": figures}
    options.output.write_text(json.dumps(report, indent=2) + "\n")
    print(f"\nWrote {options.output}")
    return ok


def main() -> int:
    options = parse_options()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        return 0 if bench(options) else 1
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
