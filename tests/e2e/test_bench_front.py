"""bench/front.py's plumbing, at a size that says nothing of speed."""

import subprocess
import sys

import front
from harness import ROOT, STSERVE


def test_every_route_is_carried_and_too_few_streams_fail():
    command = [sys.executable, ROOT / "bench/front.py", "--stserve", STSERVE, "--device", "cpu"]
    command += ["--streams", "1", "--tokens", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = result.stdout.splitlines()
    assert [line[:22].strip() for line in lines[1:-2]] == list(front.ROUTES), result.stderr
    assert lines[-2].endswith("MB, with a vocabulary of 512")
    assert (lines[-1].startswith("Not met"), result.returncode) == (True, 1)
