"""The log, as text and as JSON."""

import json
import re
import signal
from datetime import datetime

import pytest

from harness import PATIENT, Server, run_stserve, wait_until, workers

SECRET = "swordfish"
NAME = 'a "model" \\ é'
PAIR = {"workers": workers("prefill", "decode"), "served_name": NAME} | PATIENT


def entries(log):
    lines = [json.loads(line) for line in log.split("\n")[:-1]]
    for line in lines:
        datetime.strptime(line["time"], "%Y-%m-%dT%H:%M:%S.%fZ")
        assert list(line)[:4] == ["time", "level", "source", "message"]
    return lines


def test_json_follows_a_request_through_the_front_and_its_workers(tiny_model):
    log = {"format": "json", "level": "debug", "requests": True}
    with Server(tiny_model, PAIR | {"log": log}) as server:
        body = {"prompt": SECRET, "max_tokens": 5, "ignore_eos": True}
        reply = server.post("/generate", body, {"X-Request-Id": "theirs"}).json()
        refused = server.post("/generate", body | {SECRET: 1})
        assert SECRET in refused.json()["error"]["message"]
        server.wait_idle()
    lines = entries(server.log())
    assert SECRET not in server.log()
    assert any(NAME in line["message"] for line in lines)
    own = [line for line in lines if line.get("request_id") == reply["id"]]

    def told(source):
        return " ".join(line["message"] for line in own if line["source"] == source)

    assert re.search("has come.*begun prefill.*ended prefill.*has left", told("w0"))
    assert re.search("has come.*has migrated.*begun to decode.*has left", told("w1"))
    answered, ended = (line for line in own if line["source"] == "front")
    assert (answered["client_request_id"], answered["status"]) == ("theirs", 200)
    facts = {"state": "finished", "prefill_worker": "w0", "decode_worker": "w1"}
    assert ended.items() >= (reply["usage"] | facts).items()
    times = reply["timestamps"]
    assert ended["tpot_ms"] == pytest.approx((times[-1] - times[0]) / 4 * 1e3, abs=0.002)
    (refusal,) = (x for x in lines if x.get("request_id") == refused.headers["X-Request-Id"])
    assert (refusal["state"], refusal["error"]) == ("failed", refused.json()["error"]["code"])
    assert refusal["error"] in refusal["message"]


def test_text_names_only_the_requests_that_the_server_failed(tiny_model):
    with Server(tiny_model, PAIR) as server:
        served = server.generate(SECRET)
        server.stctl("drain", "w0")
        server.stctl("drain", "w1")
        with server.send_and_hold(SECRET):
            waiting = wait_until(lambda: server.get("/admin/requests").json()["requests"])[0]
            server.process.send_signal(signal.SIGINT)
            server.stop()  # a second signal fails what is left
    assert served["id"] not in server.log() and SECRET not in server.log()
    assert f"warning front: request {waiting['id']} failed (shutting_down)" in server.log()
    for line in server.log().splitlines():
        assert re.fullmatch(r"[-\d]{10}T[:.\d]{12}Z (info|warning) (front|w\d): .+", line)


def test_a_level_drops_what_is_below_it_and_a_last_error_is_json_too(tmp_path):
    settings = ["--set", "log.format=json", "--set", "log.level=error"]
    result = run_stserve("--model", tmp_path, "--device", "cpu", "--port", 0, *settings)
    (line,) = entries(result.stderr)
    assert (result.returncode, line["level"]) == (1, "error")
    assert "config.json" in line["message"]
