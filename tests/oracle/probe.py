"""Runs the program of probe.c, or of another probe in this folder."""

import json
import os
import subprocess

from harness import BUILD, FAULT_REPORT, TIMEOUT_S


class Refused(Exception):
    """The program's own message for a bad input."""


def probe(command, target, inputs=(), env=None, program="probe"):
    """Returns each line of the answer. `inputs` is JSON values, or text to send as it is."""
    text = inputs if isinstance(inputs, str) else "".join(json.dumps(i) + "\n" for i in inputs)
    result = subprocess.run(
        [BUILD / "tests" / program, command, target],
        input=text.encode(),
        env={**os.environ, **(env or {})},
        capture_output=True,
        timeout=TIMEOUT_S,
        check=False,
    )
    log = result.stderr.decode(errors="replace")
    assert result.returncode in (0, 1) and not FAULT_REPORT.search(log), log
    if result.returncode:
        raise Refused(log)
    return [json.loads(line) for line in result.stdout.splitlines()]
