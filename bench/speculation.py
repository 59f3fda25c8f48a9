"""Times one sequence with and without speculation, on a chat model's real weights."""

import argparse
import json
import os
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import load
import servers
from load import BenchError

CODE = '''def read_orders(path):
    """Reads a file of orders, and skips the lines that are empty."""
    orders = []
    with open(path, encoding="utf-8") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            customer, product, quantity, price = line.rstrip().split(";")
            if int(quantity) <= 0:
                raise ValueError(f"line {number}: the quantity must be positive")
            orders.append((customer, product, int(quantity), float(price)))
    return orders


def totals_by_customer(orders, discount=0.0):
    """Sums what each customer owes, after the discount."""
    totals = {}
    for customer, product, quantity, price in orders:
        amount = quantity * price * (1 - discount)
        totals[customer] = totals.get(customer, 0) + amount
    return totals


def print_report(orders, limit=10):
    """Prints the customers who owe the most, and the sum for all of them."""
    totals = totals_by_customer(orders)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for place, (customer, amount) in enumerate(ranked[:limit], start=1):
        print(f"{place:>3}. {customer:<30} {amount:>12.2f}")
    print(f"{len(totals)} customers owe {sum(totals.values()):.2f} in all")
'''
TASKS = {
    "edit": f"```python\n{CODE}```\nReturn all of this code, with `orders` renamed to `rows`.",
    "story": "Write a long story about a lighthouse keeper who finds a map.",
}


@dataclass
class Result:
    text: str
    tokens: int
    wall_s: float
    busy_s: float
    drafted: int
    accepted: int


def processor_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def chat(address: load.Address, text: str, **fields: float) -> Any:
    body = {"messages": [{"role": "user", "content": text}], "seed": 1, **fields}
    request = urllib.request.Request(
        f"http://{address.host}:{address.port}/v1/chat/completions",
        json.dumps(body).encode(),
    )
    with servers.DIRECT.open(request) as reply:
        return json.load(reply)


def measure(address: load.Address, task: str, max_tokens: int, temperature: float) -> Result:
    """The prompt is cached first, so the figures are of decoding."""
    chat(address, TASKS[task], max_tokens=1)
    before = servers.status(address)["workers"][0]
    pid = before["pids"][0]
    began_s, busy_s = time.monotonic(), processor_s(pid)
    reply = chat(address, TASKS[task], max_tokens=max_tokens, temperature=temperature)
    wall_s, busy_s = time.monotonic() - began_s, processor_s(pid) - busy_s
    after = servers.status(address)["workers"][0]["speculation"]
    drafted, accepted = (after[key] - before["speculation"][key] for key in ("drafted", "accepted"))
    text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
    return Result(text, tokens, wall_s, busy_s, drafted, accepted)


def describe(result: Result, plain: Result) -> str:
    rate = result.tokens / result.wall_s
    return (
        f"{result.tokens:>7}{rate:>10.1f}{rate / (plain.tokens / plain.wall_s):>10.2f}"
        f"{result.tokens / result.busy_s:>17.1f}{result.drafted:>9}{result.accepted:>10}"
        f"  {'same' if result.text == plain.text else 'different'}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stserve", type=Path, default=Path("build/stserve"), help="the program to time")
    add("--model", type=Path, default=Path("HuggingFaceTB/SmolLM2-360M-Instruct"))
    add("--draft-model", help="a smaller model or an EAGLE-3 head to time")
    add("--temperature", type=float, default=0, help="default: 0, which is greedy")
    add("--max-tokens", type=int, default=400, help="of each reply (default: 400)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to stserve")
    options = parser.parse_args()
    settings = ['workers=[{"role":"both"}]', "dummy_weights=false", "speculation.method=auto"]
    settings += [f"speculation.model={options.draft_model}"] if options.draft_model else []
    settings += options.set
    plain: dict[str, Result] = {}
    print("Task   Method  Tokens  Tokens/s  Speed-up  Per processor s  Drafted  Accepted  Reply")
    try:
        for wanted in ([*settings, "speculation.method=off"], settings):
            with servers.serving(options.stserve, options.model, wanted) as address:
                for task in TASKS:
                    result = measure(address, task, options.max_tokens, options.temperature)
                    method = servers.status(address)["workers"][0]["speculation"]["method"]
                    figures = describe(result, plain.setdefault(task, result))
                    print(f"{task:<7}{method:<7}{figures}", flush=True)
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
