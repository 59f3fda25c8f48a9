"""Times TPOT under a JSON schema against TPOT without one, at batch 32 with random weights."""

import argparse
import itertools
import json
import random
import statistics
import sys
import time
import urllib.error
from pathlib import Path

import rows
import servers
from load import Address, BenchError

BATCH, BOUND, FIRST_TOKENS = 32, 1.10, 16
SEEDS = itertools.count()

Schema = dict[str, object]


def rows_of(**properties: Schema) -> Schema:
    """It never ends, and each row is counted, so that few states come twice in one sequence."""
    row = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": row, "minItems": 100_000}


SCHEMAS = {
    "strings, numbers and structure": rows_of(
        name={"type": "string", "maxLength": 40},
        age={"type": "integer", "minimum": 0, "maximum": 120},
        score={"type": "number"},
        kind={"enum": ["cat", "dog", "bird"]},
        tags={"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
        note={"anyOf": [{"type": "string", "maxLength": 100}, {"type": "null"}]},
    ),
    "patterns and formats": rows_of(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
        day={"type": "string", "format": "date"},
        mail={"type": "string", "format": "email"},
    ),
}


def seconds(
    address: Address, prompts: list[list[int]], tokens: int, schema: Schema | None
) -> float:
    """Each call has its own seed and its own schema's title, so it starts with no mask known."""
    seed = next(SEEDS)
    body = {"prompt": prompts, "max_tokens": tokens, "seed": seed, "ignore_eos": True}
    if schema:
        named = {"name": "rows", "schema": {**schema, "title": str(seed)}}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    url, data = f"http://{address[0]}:{address[1]}/v1/completions", json.dumps(body).encode()
    began = time.monotonic()
    try:
        with servers.DIRECT.open(url, data) as reply:
            elapsed, answer = time.monotonic() - began, json.load(reply)
    except urllib.error.HTTPError as error:
        raise BenchError(f"a request was refused: {error.read().decode()}") from error
    if answer["usage"]["completion_tokens"] != tokens * len(prompts):
        raise BenchError("a sequence ended early")
    if schema and not all(choice["text"].startswith("[") for choice in answer["choices"]):
        raise BenchError("the schema was not enforced")
    return elapsed


def tpot_s(address: Address, prompts: list[list[int]], tokens: int, schema: Schema | None) -> float:
    """A short run's time is taken from a long one's, which leaves only decode steps."""
    short_s = seconds(address, prompts, FIRST_TOKENS, schema)
    return (seconds(address, prompts, FIRST_TOKENS + tokens, schema) - short_s) / tokens


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stserve", type=Path, default=Path("build/stserve"))
    add("--model", type=Path, required=True, help="a folder with a config and a real tokenizer")
    add("--prompt-tokens", type=int, default=1024)
    add("--tokens", type=int, default=256, help="timed steps in a run")
    add("--repeats", type=int, default=3)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to stserve")
    return parser.parse_args()


def meets_bound(options: argparse.Namespace) -> bool:
    prompts = [random.Random(i).choices(range(256), k=options.prompt_tokens) for i in range(BATCH)]
    cases = {"no schema": None, **SCHEMAS}
    settings = ["device=cuda", *rows.NO_OBJECTIVES, *options.set]
    with servers.serving(options.stserve, options.model, settings) as address:
        # This puts the prompts in the prefix cache, and has the worker index its vocabulary.
        seconds(address, prompts, 2, rows_of())
        rounds = [
            [tpot_s(address, prompts, options.tokens, schema) for schema in cases.values()]
            for _ in range(options.repeats)
        ]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for title, median in zip(cases, medians, strict=True):
        print(f"TPOT, {title:32}{median * 1e3:9.3f} ms{median / medians[0]:8.3f}")
    met: bool = max(medians) <= BOUND * medians[0]
    print(f"{'within' if met else 'NOT within'} {BOUND:.2f}")
    return met


def main() -> int:
    try:
        return 0 if meets_bound(parse_options()) else 1
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
