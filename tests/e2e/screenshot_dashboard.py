"""Remakes docs/dashboard.png: two prefill and two decode workers on the CPU, under load."""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path

from browser import Browser
from harness import ROOT, STCTL, Server, workers

CONFIG = {
    "served_name": "SmolLM2-135M-Instruct",
    "workers": workers("prefill", "prefill", "decode", "decode"),
    "cache": {"block_tokens": 16, "blocks": 96},
    "cpu": {"threads": 1},
    "max_context": 1024,
    "slo": {"ttft_ms": 1500, "tpot_ms": 125},
}


def write_trace(path):
    lengths = random.Random(1)
    rows = (
        f"2024-01-01 00:00:00,{lengths.randint(30, 130)},{lengths.randint(8, 32)}\n"
        for _ in range(1000)
    )
    path.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rate", default="2", help="requests a second")
    parser.add_argument("--seconds", type=float, default=48)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/dashboard.png")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Browser() as browser,
        Server(args.model, CONFIG) as server,
    ):
        trace = Path(folder) / "trace.csv"
        write_trace(trace)
        load = [
            "--trace",
            trace,
            "--arrivals",
            "poisson",
            "--rate",
            args.rate,
            "--requests",
            "1000",
        ]
        with subprocess.Popen([STCTL, "bench", "--url", server.url, *load]) as bench:
            try:
                time.sleep(args.seconds)
                browser.open(server.url, dark=True, scale=1.5)
                browser.wait_text("#model")
                browser.type("#length", "48")
                browser.type("#prompt", "In one sentence, what is a cache?", enter=True)
                browser.wait_text("#timing", "TPOT")
                browser.run("document.activeElement.blur()")
                args.output.write_bytes(browser.screenshot())
            finally:
                bench.kill()


if __name__ == "__main__":
    main()
