"""deploy/nginx under nginx, with only its certificate's paths changed."""

import contextlib
import json

import openai
import pytest

from harness import Server, frozen, workers
from lab import DEPLOY, call, need, send, streamed_tokens, wait_for

KEY = "a-key"
LONG = {"prompt": "one", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def server(lab, model):
    (lab.folder / "api.key").write_text(KEY)
    config = {
        "workers": workers("both"),
        "listen": {"port": 8000},
        "auth": {"api_key_file": str(lab.folder / "api.key")},
    }
    with Server(model, config) as running:
        yield running


@pytest.fixture(scope="module")
def tls(lab, server):
    """Starts nginx, and returns what a request to it needs."""
    need(nginx="nginx-light")
    certificate, _ = lab.make_certificate()
    site = (DEPLOY / "nginx/stserve.conf").read_text().replace("/etc/stserve", str(lab.folder))
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (lab.folder / "nginx.conf").write_text(
        f"daemon off; user root; pid pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"
    )
    lab.start("nginx", "nginx", "-p", lab.folder, "-e", "stderr", "-c", "nginx.conf")
    wait_for(lambda: call("localhost", "GET", "/ready", certificate=certificate).status, "nginx")
    return {"certificate": certificate, "key": KEY}


def get(server, path):
    return server.get(path, {"Authorization": f"Bearer {KEY}"}).json()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_client_streams_through_it(tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls["certificate"]))
    client = openai.OpenAI(base_url="https://localhost/v1", api_key=KEY)
    request = {"model": client.models.list().data[0].id, "prompt": "one", "temperature": 0}
    chunks = client.completions.create(**request, stream=True)
    whole = client.completions.create(**request).choices[0].text
    assert whole and "".join(chunk.choices[0].text for chunk in chunks) == whole


def test_every_token_made_so_far_has_arrived_while_the_worker_is_stopped(tls, server, alone):
    (pid,) = get(server, "/admin/status")["workers"][0]["pids"]
    with send("localhost", "POST", "/generate", {**LONG, "stream": True}, **tls) as stream:
        lines = [stream.readline()]
        with frozen(pid):
            (request,) = get(server, "/admin/requests")["requests"]
            while (
                sum(len(json.loads(x)["token_ids"]) for x in lines) < request["completion_tokens"]
            ):
                lines.append(stream.readline())
            assert get(server, "/admin/status")["workers"][0]["pids"] == [pid]
        assert streamed_tokens([*lines, *stream]) == alone.generate(**LONG)["token_ids"]


def test_hanging_up_cancels_the_request(tls, server):
    (pid,) = get(server, "/admin/status")["workers"][0]["pids"]
    stream = send("localhost", "POST", "/generate", {**LONG, "stream": True}, **tls)
    with contextlib.closing(stream), frozen(pid):
        assert get(server, "/admin/requests")["requests"]
        stream.close()
        wait_for(lambda: not get(server, "/admin/requests")["requests"], "the cancel")
        assert get(server, "/admin/status")["workers"][0]["pids"] == [pid]


def test_keys_origins_and_large_bodies_pass_and_metrics_do_not(tls):
    body = {"prompt": "a " * 1_000_000}
    own, other = {"Origin": "https://localhost"}, {"Origin": "https://other.example"}
    assert call("localhost", "POST", "/tokenize", body, headers=own, **tls).status == 200
    assert call("localhost", "GET", "/v1/models", headers=other, **tls).status == 403
    assert call("localhost", "GET", "/v1/models", certificate=tls["certificate"]).status == 401
    for path in ["/metrics", "/metrics?x", "//metrics"]:
        assert call("localhost", "GET", path, **tls).status == 404
