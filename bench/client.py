"""A load generator for POST /generate as an event stream.

While the clock runs it only stamps and stores what arrives, and all parsing waits until the end,
so one thread keeps up with thousands of streams.
"""

import json
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

Address = tuple[str, int]
SILENCE_LIMIT_S = 120


class BenchError(Exception):
    """A measurement that cannot be trusted, with the reason."""


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    start_s: float = 0.0  # after the run begins
    sampling: dict[str, float] = field(default_factory=dict)  # greedy if empty


@dataclass
class Result:
    start_s: float
    token_times_s: list[float]

    @property
    def ttft_s(self) -> float:
        return self.token_times_s[0] - self.start_s

    @property
    def tpot_s(self) -> float:
        times = self.token_times_s
        return (times[-1] - times[0]) / max(len(times) - 1, 1)


Received = list[tuple[float, bytes]]


def _encode(address: Address, request: Request) -> bytes:
    fields = {"prompt": request.prompt, "max_tokens": request.max_tokens, "temperature": 0}
    body = json.dumps({**fields, "ignore_eos": True, "stream": True, **request.sampling})
    return (
        f"POST /generate HTTP/1.1\r\nHost: {address[0]}:{address[1]}\r\n"
        "Accept: text/event-stream\r\nContent-Type: application/json\r\nConnection: close\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def _body_pieces(received: Received) -> Iterator[tuple[float, bytes]]:
    """Undoes HTTP's framing: each chunk, with the time at which its last byte came."""
    pending, in_body = b"", False
    for at, data in received:
        pending += data
        if not in_body:
            head, blank, body = pending.partition(b"\r\n\r\n")
            if not blank:
                continue
            if not head.startswith(b"HTTP/1.1 200"):
                reply = b"".join(data for _, data in received).decode(errors="replace")
                raise BenchError(f"a request was refused: {reply}")
            pending, in_body = body, True
        while (line_end := pending.find(b"\r\n")) > 0:
            end = line_end + 2 + int(pending[:line_end], 16)
            if len(pending) < end + 2:
                break
            yield at, pending[line_end + 2 : end]
            pending = pending[end + 2 :]


def token_times(received: Received) -> list[float]:
    """When each token of a reply arrived."""
    times: list[float] = []
    partial = b""
    for at, piece in _body_pieces(received):
        *lines, partial = (partial + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise BenchError(f"a stream failed: {event['error']}")
                times += [at] * len(event["token_ids"])
    return times


def _exchange(
    address: Address, requests: Sequence[Request], event_limit: float
) -> tuple[float, list[Received]]:
    received: list[Received] = [[] for _ in requests]
    unsent = deque(
        (request.start_s, _encode(address, request), log)
        for request, log in zip(requests, received, strict=True)
    )
    events = 0
    with selectors.DefaultSelector() as selector:
        began = heard = time.monotonic()
        while (unsent or selector.get_map()) and events < event_limit:
            if unsent and time.monotonic() >= began + unsent[0][0]:
                _, message, log = unsent.popleft()
                connection = socket.create_connection(address)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(message)
                selector.register(connection, selectors.EVENT_READ, (connection, log))
                heard = time.monotonic()
            for key, _ in selector.select(began + unsent[0][0] - time.monotonic() if unsent else 1):
                connection, log = key.data
                data = connection.recv(1 << 16)
                heard = time.monotonic()
                log.append((heard, data))
                events += data.count(b"data: {")
                if not data:
                    selector.unregister(connection)
                    connection.close()
            if not unsent and time.monotonic() - heard > SILENCE_LIMIT_S:
                raise BenchError(f"the server has sent nothing for {SILENCE_LIMIT_S} s")
        for key in selector.get_map().values():
            key.data[0].close()
    return began, received


def run(
    address: Address, requests: Sequence[Request], hang_up_after: int | None = None
) -> list[Result]:
    """Sends the requests, which are in order of `start_s`, each on its own connection.

    Every one must get all its tokens, unless `hang_up_after` ends the run once that many have come
    in all. Latency counts from when a request was due, so a late client flatters nothing.
    """
    began, received = _exchange(address, requests, hang_up_after or float("inf"))
    results = []
    for request, log in zip(requests, received, strict=True):
        times = token_times(log)
        if not hang_up_after and len(times) != request.max_tokens:
            raise BenchError(f"a request got {len(times)} of its {request.max_tokens} tokens")
        results.append(Result(began + request.start_s, times))
    return results
