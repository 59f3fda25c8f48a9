"""Runs `stserve worker --join` as a user would, and keeps a cluster under load meanwhile."""

import contextlib
import http.client
import itertools
import os
import random
import re
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import FAULT_REPORT, STSERVE, TIMEOUT_S, Server, is_running, wait_until, workers

SECRET = "a secret that is long enough"
CACHE = {"block_tokens": 16, "blocks": 64}


def write_secret(folder, text=SECRET + "\n"):
    path = Path(folder) / "cluster.secret"
    path.write_bytes(text.encode())
    return path


def front(model, secret, listen="127.0.0.1:0", **config):
    """A front that has no workers of its own, unless `config` names some."""
    cluster = {"listen": listen, "secret_file": str(secret)}
    return Server(
        model, {"workers": [], "cache": CACHE, "cpu": {"threads": 1}, "cluster": cluster, **config}
    )


def cluster_address(server):
    return re.search(r"workers may join at (\S+)", server.log())[1]


def named(server, name):
    """That joined worker's status, or None."""
    return next((each for each in server.status()["workers"] if each["name"] == name), None)


def wait_state(server, name, state="ready", restarts=0):
    def reached():
        worker = named(server, name)
        return worker and worker["state"] == state and worker["restarts"] >= restarts and worker

    return wait_until(reached, what=f"{name} to be {state}")


class Agent:
    """One `stserve worker`. Leaving its `with` block stops it, and checks that it ends cleanly."""

    def __init__(self, address, secret, *args, env=None, prefix=()):
        self.expected_exit = 0
        self._log = tempfile.NamedTemporaryFile(prefix="stserve-agent-")  # noqa: SIM115
        args = [str(arg) for arg in args]
        device = [] if "--devices" in args else ["--device", "cpu"]
        flags = ["--join", address, "--secret-file", secret, "--health-port", "0", *device]
        self.process = subprocess.Popen(
            [*prefix, STSERVE, "worker", *flags, *args],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.stop()
        finally:
            self.process.kill()
            self.process.wait()
            print(self.log())  # pytest shows it with a failure
            self._log.close()

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_log(self, words):
        def logged():
            running = self.process.poll() is None
            found = re.search(words, self.log())
            assert found or running, self.log()
            return found

        return wait_until(logged, what=words)

    def probe(self, path, host="127.0.0.1"):
        port = self.wait_log(r"answering probes on \S+ port (\d+)")[1]
        with contextlib.closing(http.client.HTTPConnection(host, port, TIMEOUT_S)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    def wait_ready(self):
        wait_until(lambda: self.probe("/ready") == 200, what="the worker to be ready")

    def ranks(self):
        pid = self.process.pid
        with contextlib.suppress(FileNotFoundError):
            return [
                int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            ]
        return []

    def stop(self):
        """Sends SIGTERM to it and its ranks, as Slurm does, and checks how it ends."""
        ranks = self.ranks()
        self.process.send_signal(signal.SIGTERM)
        for pid in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        assert self.process.wait(TIMEOUT_S) == self.expected_exit, self.log()
        wait_until(lambda: not any(map(is_running, ranks)), what="its ranks to end")
        assert not FAULT_REPORT.search(self.log()), self.log()

    def kill(self):
        self.process.kill()
        self.expected_exit = self.process.wait()

    def refusal(self):
        """Waits for it to fail, and returns its last line."""
        self.expected_exit = 1
        assert self.process.wait(TIMEOUT_S) == 1, self.log()
        return self.log().splitlines()[-1]


def make_cases(model):
    """Requests that share prefixes, each with the tokens that it gets when run alone."""
    draw = random.Random(8)
    stem = draw.choices(range(3, 256), k=100)
    bodies = [
        {
            "prompt": stem[: draw.randrange(100)] + draw.choices(range(3, 256), k=20),
            "max_tokens": draw.randint(20, 120),
            "ignore_eos": True,
            "seed": seed,
            "frequency_penalty": 0.3,
        }
        for seed in range(12)
    ]
    with Server(model, {"workers": workers("both"), "cache": {"prefix_reuse": False}}) as alone:
        return [(body, alone.generate(**body)["token_ids"]) for body in bodies]


def check_case(server, case):
    """Streams it, and returns the last object."""
    body, expected = case
    objects = list(server.stream(**body))
    assert "error" not in objects[-1], objects[-1]
    assert [token for each in objects for token in each["token_ids"]] == expected
    return objects[-1]


class Load:
    """Clients that stream requests until the `with` block ends. Each must equal its run alone."""

    def __init__(self, server, cases, clients=3, pause_s=0.04):
        self.served = 0
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(clients)
        self._clients = [
            self._pool.submit(self._be_a_client, server, cases[i::clients], pause_s * (i + 1))
            for i in range(clients)
        ]

    def _be_a_client(self, server, cases, pause_s):
        for case in itertools.cycle(cases):
            check_case(server, case)
            self.served += 1
            if self._stop.wait(pause_s):
                return

    def wait_for_more(self):
        wanted = self.served + 2 * len(self._clients)
        wait_until(lambda: self.served >= wanted or any(each.done() for each in self._clients))

    def __enter__(self):
        self.wait_for_more()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        self._pool.shutdown(wait=kind is None)
        for client in self._clients if kind is None else ():
            client.result()
