"""What a token costs the front, with 1,000 streams open.

It depends on the machine, so it runs only when named: pytest -s tests/e2e/measure_front.py
"""

import selectors
import time

import pytest

from chat_model import THINKING, add_template
from harness import Server, workers
from test_crowd import posted, processor_s, sockets  # noqa: F401
from tiny_model import make_tiny_model

STREAMS, TOKENS = 1000, 40
BUDGET_S = 1 / 50_000  # of one core, for each token
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
CASES = {
    "completions": ("/v1/completions", {"prompt": "Hello"}),
    "chat": ("/v1/chat/completions", HELLO),
    "chat with tools": ("/v1/chat/completions", HELLO | {"tools": [{"function": {"name": "f"}}]}),
}


def read_streams(connections):
    """Returns the number of events, once every stream has ended."""
    texts = dict.fromkeys(connections, b"")
    with selectors.DefaultSelector() as selector:
        for each in connections:
            selector.register(each, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                received = key.fileobj.recv(1 << 16)
                assert received, texts[key.fileobj]
                texts[key.fileobj] += received
                if b"[DONE]" in texts[key.fileobj][-30:]:
                    selector.unregister(key.fileobj)
    return sum(text.count(b"data: {") for text in texts.values())


@pytest.mark.parametrize("case", CASES)
def test_the_front_carries_50000_tokens_a_second_on_one_core(tmp_path, sockets, case):  # noqa: F811
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    folder = add_template(make_tiny_model(tmp_path, **small), THINKING)
    config = {"workers": workers("both"), "batch": {"sequences": STREAMS, "rows": 2048}}
    config |= {"cache": {"blocks": 4 * STREAMS}, "slo": False, "cpu": {"threads": 1}}
    path, body = CASES[case]
    request = posted(path, body | {"stream": True, "max_tokens": TOKENS, "ignore_eos": True})
    with Server(folder, config) as server:
        connections = [sockets(server) for _ in range(STREAMS)]
        began_s, used_s = time.monotonic(), processor_s(server)
        for each in connections:
            each.sendall(request)
        tokens = read_streams(connections)
        each_s = (processor_s(server) - used_s) / tokens
        rate = tokens / (time.monotonic() - began_s)
    print(f"{case}: {each_s * 1e6:.1f} us of the front a token, at {rate:,.0f} tokens/s")
    assert tokens == STREAMS * TOKENS
    assert each_s < BUDGET_S
