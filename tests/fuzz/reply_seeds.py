"""Writes a reply in each format, under every set of options, into the folder that it is given."""

import sys
from pathlib import Path

CALL = '{"name": "f", "arguments": {"a": ["}", {"é": "\\""}]}}'
REPLIES = [
    f"<think>\nhm\n</think>\n\nSo.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
    '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}',
    f'[TOOL_CALLS][{CALL}, {{"arguments": "{{}}", "name": "g", "id": null}}]',
]

for number, reply in enumerate(REPLIES):
    for options in range(24):
        Path(sys.argv[1], f"seed-{number}-{options}").write_bytes(bytes([options]) + reply.encode())
