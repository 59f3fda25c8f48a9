"""Four prefill and four decode workers on one device, under load, while pairs of them fail.

It is meant for the links over NCCL, and runs only where ST_TEST_DEVICE names `cuda` or `cpu`.
"""

import itertools
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENT, Server, in_parallel, wait_until, workers
from tiny_model import make_tiny_model

DEVICE = {"cuda": "cuda:0", "cpu": "cpu"}.get(os.environ.get("ST_TEST_DEVICE", ""))
CLIENTS, TOKENS = 24, 12
ROUNDING = 0.05  # in a log-probability, which on a GPU depends on the batch
SETTINGS = PATIENT | {
    "cache": {"blocks": 400, "prefix_reuse": False},
    "batch": {"rows": 1024, "sequences": 16},
    "cpu": {"threads": 1},
}
# In each round, one worker is killed while another is frozen until the front kills it.
ROUNDS = [(0, 5), (6, 1)]
# Each row takes every expert, since on a GPU the batch's rounding could settle a router's near tie.
MODELS = {
    "dense": {},
    "experts": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 4},
}

pytestmark = pytest.mark.skipif(not DEVICE, reason="ST_TEST_DEVICE names no device")


def generate(server, seed):
    draw = random.Random(seed)
    prompt = [draw.randrange(3, 256) for _ in range(draw.randint(60, 400))]
    return server.generate(prompt, max_tokens=TOKENS, ignore_eos=True, temperature=0, logprobs=0)


def assert_equal_within_rounding(reply, alone):
    """After two tokens that tie, the replies may part."""
    assert len(reply["token_ids"]) == TOKENS
    for i in range(TOKENS):
        assert reply["logprobs"][i] == pytest.approx(alone["logprobs"][i], abs=ROUNDING)
        if reply["token_ids"][i] != alone["token_ids"][i]:
            break


@pytest.mark.parametrize("kind", MODELS)
def test_no_request_is_lost_and_no_healthy_worker_restarts(tmp_path, kind):
    model = make_tiny_model(tmp_path, **MODELS[kind])
    with Server(model, SETTINGS | {"workers": workers("both", device=DEVICE)}) as server:
        alone = [generate(server, seed) for seed in range(40)]
    routes, stop = [], threading.Event()

    def ask(seed):
        reply = generate(server, seed % len(alone))
        assert_equal_within_rounding(reply, alone[seed % len(alone)])
        routes.append((reply["workers"]["prefill"], reply["workers"]["decode"]))

    def be_a_client(first):
        for seed in itertools.count(first):
            if stop.is_set():
                return
            ask(seed)

    def serve_until(restarts):
        """Until those restarts are over, and blocks have since crossed all sixteen links."""

        def is_whole():
            assert not any(client.done() and client.exception() for client in clients)
            seen = [(w["state"], w["restarts"]) for w in server.status()["workers"]]
            return seen == [("ready", count) for count in restarts]

        def has_used_every_link():
            """It takes a burst to reach the last prefill workers, since the first idle one wins."""
            in_parallel(ask, random.Random(len(routes)).sample(range(len(alone)), CLIENTS))
            return is_whole() and len({r for r in routes[first:] if r[0] != r[1]}) == 16

        wait_until(is_whole, what=f"restarts {restarts}")
        first = len(routes)
        wait_until(has_used_every_link)

    pools = workers(*["prefill"] * 4, *["decode"] * 4, device=DEVICE)
    with Server(model, SETTINGS | {"workers": pools}) as server:
        restarts = [0] * len(pools)
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(be_a_client, i) for i in range(CLIENTS)]
            try:
                serve_until(restarts)
                for killed, frozen in ROUNDS:
                    pids = server.worker_pids()
                    os.kill(pids[frozen], signal.SIGSTOP)
                    os.kill(pids[killed], signal.SIGKILL)
                    restarts[killed] += 1
                    restarts[frozen] += 1
                    serve_until(restarts)
            finally:
                stop.set()
                for client in clients:
                    client.result()
        status = server.wait_idle()
    print(server.log(), len(routes), "requests;", status["migration"])
    assert [worker["restarts"] for worker in status["workers"]] == restarts
    lost = re.findall(r"the link from w(\d) to w(\d) is down", server.log())
    assert all(restarts[int(a)] or restarts[int(b)] for a, b in lost)
