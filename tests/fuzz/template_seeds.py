"""Writes random templates, and any real ones in ST_TEST_DATA, into the folder that it is given."""

import json
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "oracle"))

import random_templates

CHAT = {
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "<think>b</think>c"},
    ],
    "tools": [{"function": {"name": "f", "description": "", "parameters": {"properties": {}}}}],
    "bos_token": "<s>",
    "eos_token": "</s>",
}

makers = [random_templates.expression, random_templates.statements, random_templates.spacing]
seeds = [(make(seed), random_templates.VARIABLES) for make in makers for seed in range(300)]
seeds.append(("{{ strftime_now('%d %b %Y %f%z') }}{{ raise_exception('no') }}", {}))
if "ST_TEST_DATA" in os.environ:
    real = sorted(Path(os.environ["ST_TEST_DATA"]).glob("chat-templates/*.jinja"))
    seeds += [(path.read_text(encoding="utf-8"), CHAT) for path in real]
for number, (source, variables) in enumerate(seeds):
    Path(sys.argv[1], f"seed-{number}").write_bytes(f"{source}\0{json.dumps(variables)}".encode())
