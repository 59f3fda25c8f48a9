"""The front's HTTP, through raw sockets: what real clients send, and every limit."""

import http.client
import json
import socket

import pytest

from harness import TIMEOUT_S, Server, wait_until, workers

REQUEST = {"prompt": "the cat", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
BODY = json.dumps(REQUEST).encode()
BODY_LIMIT = 200_000


@pytest.fixture(scope="module")
def server(tiny_model):
    config = {"workers": workers("both"), "limits": {"body_bytes": BODY_LIMIT}}
    with Server(tiny_model, config) as running:
        yield running


@pytest.fixture(scope="module")
def expected(server):
    return server.generate(**REQUEST)["token_ids"]


class Client:
    """One connection, whose replies are parsed by Python's own HTTP client."""

    def __init__(self, server):
        self.socket = socket.create_connection((server.host, server.port), TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb", buffering=0)
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def makefile(self, _mode):
        return self.socket.makefile("rb", buffering=0)  # so that it reads no further reply

    def reply(self, method="POST"):
        with http.client.HTTPResponse(self, method=method) as response:
            response.begin()
            body = b"".join(iter(lambda: response.read(1), b""))
            return response, body

    def tokens(self):
        response, body = self.reply()
        assert response.status == 200, body
        return [token for line in body.splitlines() for token in json.loads(line)["token_ids"]]

    def refusal(self):
        response, body = self.reply()
        assert response.headers["Content-Type"] == "application/json"
        assert self.file.read() == b""
        return response.status, json.loads(body)["error"]["code"]


def head(*headers):
    return "\r\n".join(["POST /generate HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def post(body, *headers):
    return head(f"Content-Length: {len(body)}", *headers) + body


def chunked(body, size):
    parts = [body[at : at + size] for at in range(0, len(body), size)] + [b""]
    framed = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts)
    return head("Transfer-Encoding: chunked") + framed


WAYS_TO_ASK = {
    "chunked": chunked(BODY, 7),
    "curl's content type": post(BODY, "Content-Type: application/x-www-form-urlencoded"),
    "byte-order mark": post(b"\xef\xbb\xbf" + BODY),
    "offer of HTTP/2": post(BODY, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"),
    "body at the limit": post(BODY.ljust(BODY_LIMIT)),
    "HTTP/1.0": post(BODY).replace(b"HTTP/1.1", b"HTTP/1.0"),
    "query": post(BODY).replace(b"/generate", b"/generate?a=b"),
}


@pytest.mark.parametrize("way", WAYS_TO_ASK)
def test_every_way_of_asking_gets_the_same_answer(server, expected, way):
    with Client(server) as client:
        client.send(WAYS_TO_ASK[way])
        assert client.tokens() == expected


def test_a_byte_at_a_time(server, expected):
    with Client(server) as client:
        for byte in post(BODY):
            client.send(bytes([byte]))
        assert client.tokens() == expected


def test_expect_continue_is_answered_before_the_body(server, expected):
    with Client(server) as client:
        client.send(head("Expect: 100-continue", f"Content-Length: {len(BODY)}"))
        assert client.file.readline() + client.file.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.send(BODY)
        assert client.tokens() == expected


def test_a_connection_is_reused_after_a_stream_and_after_an_error(server, expected):
    streamed = post(json.dumps({**REQUEST, "stream": True}).encode())
    with Client(server) as client:
        client.send(streamed + post(b"{") + post(BODY.ljust(50_000)) + streamed)
        assert client.tokens() == expected
        assert client.reply()[0].status == 400
        assert client.tokens() == expected
        assert client.tokens() == expected
        client.send(post(BODY))
        assert client.tokens() == expected


def test_each_chunk_of_a_stream_is_one_json_line(server, expected):
    with Client(server) as client:
        client.send(post(json.dumps({**REQUEST, "stream": True}).encode()))
        while client.file.readline() != b"\r\n":
            pass
        tokens = []
        while size := int(client.file.readline(), 16):
            line = client.file.readline()
            assert (len(line), client.file.readline()) == (size, b"\r\n")
            tokens += json.loads(line)["token_ids"]
        assert tokens == expected


def test_head_has_no_body(server, expected):
    with Client(server) as client:
        client.send(b"HEAD /health HTTP/1.1\r\n\r\n" + post(BODY))
        assert client.reply("HEAD")[0].status == 200
        assert client.tokens() == expected


REFUSED = {
    "not HTTP": (b"hello there\r\n\r\n", 400, "malformed_request"),
    "TLS": (b"\x16\x03\x01\x02\x00\x01\x00", 400, "malformed_request"),
    "two lengths": (post(BODY, "Content-Length: 1"), 400, "malformed_request"),
    "length and chunks": (post(BODY, "Transfer-Encoding: chunked"), 400, "malformed_request"),
    "bad chunk": (head("Transfer-Encoding: chunked") + b"zz\r\n", 400, "malformed_request"),
    "long header": (post(BODY, "X: " + "a" * 40_000), 431, "headers_too_large"),
    "many headers": (post(BODY, *["X:"] * 20_000), 431, "headers_too_large"),
    "long URL": (b"GET /" + b"a" * 40_000 + b" HTTP/1.1\r\n\r\n", 414, "url_too_long"),
    "large body, declared": (head(f"Content-Length: {BODY_LIMIT + 1}"), 413, "body_too_large"),
    "large body, sent": (post(b" " * 8_000_000), 413, "body_too_large"),
    "large body, chunked": (chunked(b" " * (BODY_LIMIT + 1), 9000), 413, "body_too_large"),
    "other expectation": (post(BODY, "Expect: miracles"), 417, "expectation_failed"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_told_why_and_harms_no_other(server, expected, case):
    request, status, code = REFUSED[case]
    with Client(server) as client:
        client.send(request)
        assert client.refusal() == (status, code)
    assert server.generate(**REQUEST)["token_ids"] == expected


def test_unknown_routes_and_methods(server):
    missing, wrong = server.get("/generat"), server.get("/generate")
    assert missing.status == 404
    assert "POST /generate" in missing.json()["error"]["message"]
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")
    assert set(wrong.json()["error"]) == {"message", "type", "param", "code"}


def test_clients_that_leave_at_any_point_of_a_large_request_harm_no_other(server, expected):
    request = post(json.dumps({"prompt": "the cat " * 900, "max_tokens": 500}).encode())
    for length in [1, 30, 200, len(request) - 1, *[len(request)] * 30]:
        with Client(server) as client:
            client.send(request[:length])
    assert server.generate(**REQUEST)["token_ids"] == expected
    server.wait_idle()


def test_a_slow_reader_gets_merged_objects_and_loses_nothing(server):
    fields = {"max_tokens": 1500, "n": 2, "seed": 1, "ignore_eos": True, "logit_bias": {"1": 100}}
    stream = server.stream("a", **fields)  # each object repeats all the text, six bytes a token
    objects = [next(stream)]
    server.wait_idle()
    objects += stream
    assert len(objects) < 2 * 1500
    for index in range(2):
        own = [each for each in objects if each["index"] == index]
        assert [token for each in own for token in each["token_ids"]] == [1] * 1500
        assert "".join(each["delta"] for each in own) == own[-1]["text"] == "\x01" * 1500


def test_connections_past_the_limit_get_503_until_one_closes(tiny_model):
    with Server(tiny_model, {"workers": workers("both"), "limits": {"connections": 2}}) as server:
        with Client(server), Client(server), Client(server) as third:
            assert third.refusal() == (503, "too_many_connections")
        wait_until(lambda: server.get("/health").status == 200)
