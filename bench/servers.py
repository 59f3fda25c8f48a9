"""Starting the servers that are timed, with random weights, and asking how they are."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from load import Address, BenchError

# An opener loads the system's certificates, which is too slow to do within a timed request.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
VLLM_START_S = 900
# Our settings that vLLM has too. It has no objectives.
VLLM_FLAGS = {"quantization": "--quantization", "cache.dtype": "--kv-cache-dtype"}


def fetch(address: Address, path: str) -> str:
    with DIRECT.open(f"http://{address.host}:{address.port}{path}", timeout=60) as reply:
        return str(reply.read().decode())


def status(address: Address) -> Any:
    return json.loads(fetch(address, "/admin/status"))


def metric(page: str, name: str) -> float:
    """The sum of a metric's samples on a page of /metrics."""
    samples = (line for line in page.splitlines() if line.startswith((f"{name}{{", f"{name} ")))
    return sum(float(line.rpartition(" ")[2]) for line in samples)


def wait_idle(address: Address) -> None:
    """Both servers give these gauges, each with its own prefix."""
    names = [
        f"{server}num_requests_{state}"
        for server in ("stserve_", "vllm:")
        for state in ("running", "waiting")
    ]
    deadline = time.monotonic() + 60
    while (page := fetch(address, "/metrics")) and any(metric(page, name) for name in names):
        if time.monotonic() > deadline:
            raise BenchError("the server still has requests a minute after its clients left")
        time.sleep(0.02)


@contextlib.contextmanager
def serving(stserve: Path, model: Path, settings: Sequence[str]) -> Iterator[Address]:
    command = [str(stserve), "--model", str(model), "--dummy-weights", "--port", "0"]
    command += ["--speculation", "off"]  # random weights repeat themselves, which flatters drafts
    command += [word for setting in settings for word in ("--set", setting)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            if not line.startswith("listening on http://"):
                raise BenchError("stserve did not start; its log is above")
            host, _, port = line.strip().removeprefix("listening on http://").rpartition(":")
            yield Address(host, int(port), stserve.with_name("stctl").absolute(), process.pid)
        finally:
            process.terminate()


def _is_healthy(address: Address) -> bool:
    try:
        fetch(address, "/health")
        return bool(json.loads(fetch(address, "/v1/models"))["data"])
    except OSError:
        return False


@contextlib.contextmanager
def serving_vllm(stctl: Path, model: Path, settings: Sequence[str]) -> Iterator[Address]:
    if not shutil.which("vllm"):
        raise BenchError("vllm is not on the PATH; install it, or leave --vllm out")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address("127.0.0.1", probe.getsockname()[1], stctl.absolute())
    command = ["vllm", "serve", str(model), "--load-format", "dummy"]
    command += ["--host", address.host, "--port", str(address.port)]
    for key, _, value in (setting.partition("=") for setting in settings):
        command += [VLLM_FLAGS[key], value] if key in VLLM_FLAGS else []
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            deadline = time.monotonic() + VLLM_START_S
            while not _is_healthy(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError("vllm did not start; its log is above")
                time.sleep(0.2)
            yield address
        finally:
            process.terminate()
