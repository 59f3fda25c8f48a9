"""POST /generate: its fields, its reply and its streams."""

import json
import math
import time

import pytest

from harness import EVENTS, Server, in_parallel, workers
from tiny_model import BOS_TOKEN, CONFIG, EOS_TOKEN, TOKENIZER_SIZE, VOCABULARY, make_tiny_model

GREEDY = {"temperature": 0, "ignore_eos": True}
CONTEXT = CONFIG["max_position_embeddings"]
ONE_TWO_THREE = [VOCABULARY[word] for word in ("one", "Ġtwo", "Ġthree")]
EMOJI = list("😀".encode())


def script(tokens):
    """Fields that make the model say up to four distinct tokens in turn."""
    biases = {str(token): 100 - 24 * place for place, token in enumerate(tokens)}
    return {
        "logit_bias": biases,
        "repetition_penalty": 100,
        "temperature": 0,
        "max_tokens": len(tokens),
    }


def joined(objects, key):
    return [item for each in objects for item in each[key]]


def say(server, tokens, **fields):
    """The reply to a script, once both stream forms are seen to agree with it."""
    fields = {**script(tokens), **fields}
    reply = server.generate("?", **fields)
    assert reply["token_ids"] == tokens[: len(reply["token_ids"])]
    for sse in (False, True):
        objects = list(server.stream("?", sse=sse, **fields))
        assert "".join(each["delta"] for each in objects) == reply["generated_text"]
        assert joined(objects, "token_ids") == reply["token_ids"]
        assert objects[-1]["finish_reason"] == reply["finish_reason"]
    return reply["generated_text"], len(reply["token_ids"]), reply["finish_reason"]


def event_names(reply):
    times = [event["timestamp"] for event in reply["lifetime_events"]]
    assert times == sorted(times)
    return [event["event_type"] for event in reply["lifetime_events"]]


def test_the_reply_to_distserve_s_client(server):
    fields = {"n": 1, "best_of": 1, "use_beam_search": False, "temperature": 1.0, "top_p": 1.0}
    before = time.monotonic(), time.time()
    reply = server.generate("the cat", **fields, max_tokens=9, ignore_eos=True, stream=False)
    after = time.monotonic(), time.time()
    assert reply["text"] == "the cat" + reply["generated_text"]
    assert (len(reply["token_ids"]), reply["finish_reason"]) == (9, "length")
    assert reply["usage"] == {"prompt_tokens": 5, "completion_tokens": 9, "cached_tokens": 0}
    assert reply["workers"] == {"prefill": "w0", "decode": "w1"}
    assert len(reply["timestamps"]) == 9
    moments = [before[0], *reply["timestamps"], after[0]]
    assert moments == sorted(moments)
    assert event_names(reply) == EVENTS
    assert all(before[1] <= event["timestamp"] <= after[1] for event in reply["lifetime_events"])
    assert not {"logprobs", "top_logprobs", "choices"} & set(reply)


def test_migration_inside_one_worker_takes_no_time(tiny_model):
    with Server(tiny_model, {"workers": workers("both")}) as server:
        reply = server.generate("a", **GREEDY)
        assert server.status()["migration"]["transport"] == "none"
    assert event_names(reply) == EVENTS
    assert reply["lifetime_events"][3]["timestamp"] == reply["lifetime_events"][4]["timestamp"]
    assert reply["workers"] == {"prefill": "w0", "decode": "w0"}


def test_token_ids_are_the_same_prompt_as_their_text(server):
    by_text = server.generate("hi", **GREEDY)
    by_ids = server.generate([BOS_TOKEN, *b"hi"], **GREEDY)
    assert len(by_text["token_ids"]) == 16
    assert (by_ids["token_ids"], by_ids["text"]) == (by_text["token_ids"], by_text["text"])
    assert by_ids["id"] != by_text["id"]


def test_null_means_absent(server):
    names = "max_tokens top_k top_p seed stop logit_bias logprobs n stream stream_options unknown"
    reply = server.generate("hi", **GREEDY, **dict.fromkeys(names.split()), cache_salt="tenant")
    assert reply["token_ids"] == server.generate("hi", **GREEDY)["token_ids"]


def test_the_stream_forms(server):
    fields = {**GREEDY, "max_tokens": 30, "logprobs": 2}
    whole = server.generate("hi", **fields)
    lines = list(server.stream("hi", **fields))
    for count, each in enumerate(lines, 1):
        assert each["text"] == "".join(earlier["delta"] for earlier in lines[:count])
        assert ("finish_reason" in each) == ("usage" in each) == (count == len(lines))
    assert (lines[-1]["text"], lines[-1]["usage"]) == (whole["generated_text"], whole["usage"])
    for key in ("token_ids", "logprobs", "top_logprobs"):
        assert joined(lines, key) == whole[key]

    without_text = [{key: each[key] for key in each if key != "text"} for each in lines]
    options = {"cumulative_text": False}
    assert list(server.stream("hi", **fields, stream_options=options)) == without_text
    body = {"prompt": "hi", "stream": True, **fields}
    reply = server.post("/generate", body, {"Accept": "text/event-stream"})
    *events, done, end = reply.body.decode().split("\n\n")
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert (done, end) == ("data: [DONE]", "")
    assert [json.loads(event.removeprefix("data: ")) for event in events] == without_text


def test_logprobs_come_before_temperature_and_bias(server):
    greedy = server.generate("hi", **GREEDY, logprobs=20, max_tokens=300)
    for token, logprob, tops in zip(
        greedy["token_ids"], greedy["logprobs"], greedy["top_logprobs"], strict=True
    ):
        values = [top["logprob"] for top in tops]
        assert (len(tops), tops[0]) == (20, {"token_id": token, "logprob": logprob})
        assert values == sorted(values, reverse=True)
        assert sum(map(math.exp, values)) <= 1.0001
    fifth = greedy["top_logprobs"][0][4]
    biases = {fifth["token_id"]: 100}
    forced = server.generate("hi", temperature=2, logit_bias=biases, logprobs=0, max_tokens=1)
    assert (forced["logprobs"], forced["top_logprobs"]) == ([fifth["logprob"]], [[]])


def test_several_choices(server):
    fields = {"seed": 7, "ignore_eos": True, "max_tokens": 12}
    reply = server.generate("hi", n=3, best_of=3, **fields)
    choices = reply["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    assert all(reply[key] == value for key, value in choices[0].items() if key != "index")
    assert reply["token_ids"] == server.generate("hi", **fields)["token_ids"]
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 36, "cached_tokens": 0}

    objects = list(server.stream("hi", n=3, **fields))
    assert [each["usage"] for each in objects if "usage" in each] == [objects[-1]["usage"]]
    for choice in choices:
        own = [each for each in objects if each["index"] == choice["index"]]
        assert joined(own, "token_ids") == choice["token_ids"]
        assert (own[-1]["text"], own[-1]["finish_reason"]) == (choice["generated_text"], "length")


@pytest.mark.parametrize(
    ("tokens", "fields", "expected"),
    [
        (EMOJI, {}, ("😀", 4, "length")),
        (EMOJI, {"max_tokens": 3}, ("\ufffd", 3, "length")),
        ([0x80, ord("a")], {}, ("\ufffda", 2, "length")),
        (EMOJI, {"stop": "😀"}, ("", 4, "stop")),
        (ONE_TWO_THREE, {"stop": "two th"}, ("one ", 3, "stop")),
        (ONE_TWO_THREE, {"stop": ["three!"]}, ("one two three", 3, "length")),
        (ONE_TWO_THREE, {"stop": ["three", " tw"]}, ("one", 2, "stop")),
        (ONE_TWO_THREE, {"stop_token_ids": ONE_TWO_THREE[1:2], "stop": "e!"}, ("one", 2, "stop")),
        ([*b"a\0b"], {}, ("a\0b", 3, "length")),
        ([*b"a\0bc"], {"stop": "\0b"}, ("a", 3, "stop")),
        ([*b'"\\\n'], {}, ('"\\\n', 3, "length")),
        ([ord("a"), EOS_TOKEN, ord("b")], {}, ("a", 2, "stop")),
        ([ord("a"), EOS_TOKEN, ord("b")], {"ignore_eos": True}, ("ab", 3, "length")),
        ([ord("a"), TOKENIZER_SIZE, ord("b")], {}, ("ab", 3, "length")),
    ],
)
def test_text_and_stops(server, tokens, fields, expected):
    assert say(server, tokens, **fields) == expected


def test_an_end_token_from_either_file_stops(tmp_path):
    model = make_tiny_model(tmp_path, eos_token_id=ord("b"))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*b"cd"]}))
    with Server(model, {"workers": workers("both")}) as server:
        for end in b"bcd":
            assert say(server, [ord("a"), end, ord("e")]) == ("a", 2, "stop")
        assert say(server, [*b"abcd"], ignore_eos=True) == ("abcd", 4, "length")


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [([EOS_TOKEN, 1], {}), ([*b"ab"], {"stop": "a"}), ([*b"ab"], {"max_tokens": 1})],
)
def test_a_request_that_ends_on_its_first_token_moves_nothing(server, tokens, fields):
    before = server.wait_idle()["migration"]["requests"]
    reply = server.generate("?", **{**script(tokens), **fields})
    assert reply["token_ids"] == tokens[:1]
    assert event_names(reply) == EVENTS[:3]
    assert reply["workers"] == {"prefill": "w0", "decode": None}
    assert server.wait_idle()["migration"]["requests"] == before


def test_a_prompt_keeps_its_nul_and_a_lone_surrogate_is_replaced(server):
    reply = server.generate("a\0b\ud800", max_tokens=1)
    assert reply["text"].startswith("a\0b\ufffd")
    assert reply["usage"]["prompt_tokens"] == 7


def test_extreme_settings_behave_as_their_limits_in_one_batch(server):
    def tokens(fields):
        return server.generate("hi", ignore_eos=True, seed=3, **fields)["token_ids"]

    greedy, plain = tokens({"temperature": 0}), tokens({})
    like_greedy = [{"temperature": 1e-40}, {"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}]
    like_greedy += [{"top_k": 1}, {"min_p": 1}]
    like_plain = [{"top_k": 2**40}, {"top_k": -1}, {"top_k": 0}]
    assert greedy != plain
    assert in_parallel(tokens, like_greedy + like_plain) == [greedy] * 6 + [plain] * 3


def test_all_64_bits_of_a_seed_count(server):
    def tokens(seed):
        return tuple(server.generate("hi", ignore_eos=True, seed=seed)["token_ids"])

    seeds = [0, 2**32, 2**53, 2**53 + 1, -1, 2**63 - 1, -(2**63)]
    alone = [tokens(seed) for seed in seeds]
    assert len({*alone, tokens(None), tokens(None)}) == len(seeds) + 2
    assert in_parallel(tokens, seeds) == alone


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_lessens_repetition(server, name):
    def distinct(**fields):
        return len(set(server.generate("hi", **GREEDY, max_tokens=150, **fields)["token_ids"]))

    assert distinct(**{name: 2}) > distinct()


BAD_VALUES = {
    "prompt": [None, 5, {}, [], [-1], [320], [1.5], ["a"], [[1]]],
    "max_tokens": [0, -1, 1.5, "5", True, 2**64],
    "temperature": [-0.1, "hot", 1e300],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1, -2.1],
    "frequency_penalty": [2.1, []],
    "repetition_penalty": [0, -1],
    "seed": [2**63, 0.5, "1"],
    "logit_bias": [[], {"-1": 1}, {"320": 1}, {"a": 1}, {"01": 1}, {"1": 101}, {"1": "1"}],
    "stop": ["", 5, [""], [5], {"a": "b"}, ["a"] * 65, "a" * 1025],
    "stop_token_ids": [5, [-1], [320], [1] * 1025],
    "ignore_eos": [1],
    "logprobs": [-1, 21, True],
    "n": [0, 129],
    "best_of": [2],
    "use_beam_search": [True],
    "stream": ["yes"],
    "stream_options": [True],
    "cache_salt": [5],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_gets_400_naming_its_field(server, name):
    for value in BAD_VALUES[name]:
        reply = server.post("/generate", {"prompt": "hi", name: value})
        assert reply.status == 400, value
        error = reply.json()["error"]
        assert (error["param"], error["type"]) == (name, "invalid_request_error")
        assert name in error["message"]


def test_an_unknown_field_gets_the_nearest_known_one(server):
    for fields, nearest in [
        ({"max_token": 5}, "max_tokens"),
        ({"stream_options": {"cumulative": False}}, "cumulative_text"),
    ]:
        error = server.post("/generate", {"prompt": "hi", **fields}).json()["error"]
        assert error["code"] == "unknown_field"
        assert f'"{nearest}"' in error["message"]


def test_a_body_that_is_no_json_object_gets_400(server):
    deep, wide = b"[" * 100_000, b'{"prompt":[' + b"1," * 300_000 + b"1]}"
    for body in [b"", b"{", b"[]", b'{"prompt":"\xff"}', b'{"n":1,"n":2}', b"{} x", deep, wide]:
        reply = server.post("/generate", body)
        assert (reply.status, reply.json()["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_too_long_gets_400_even_as_a_stream(server, stream):
    for prompt, max_tokens in [([1] * CONTEXT, 1), ([1], CONTEXT), ("a" * 200_000, 1), ("", 2**62)]:
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": stream}
        reply = server.post("/generate", body)
        assert (reply.status, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_huge_text_is_refused_by_its_beginning(server):
    error = server.post("/generate", {"prompt": "a" + "é" * 1_000_000}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "2000001 bytes" in error["message"]


def test_a_long_text_of_few_tokens_is_not_refused(tmp_path):
    model, word = make_tiny_model(tmp_path), "<" + "long" * 250 + ">"
    path = model / "tokenizer.json"
    path.write_text(path.read_text().replace("<|turn|>", word))
    with Server(model, {"workers": workers("both"), "max_context": 100}) as server:
        assert server.generate(word * 98, max_tokens=1)["usage"]["prompt_tokens"] == 99


def test_a_pool_sets_the_context_and_can_be_filled_exactly(tiny_model):
    with Server(tiny_model, {"cache": {"blocks": 4, "block_tokens": 16}}) as server:
        assert "max_context of 64 tokens" in server.log()
        for prompt, max_tokens in [(40, 8), (40, 24), (63, 1), (62, 2), (1, 63)]:
            reply = server.generate([1] * prompt, **GREEDY, max_tokens=max_tokens)
            assert len(reply["token_ids"]) == max_tokens
        assert server.post("/generate", {"prompt": [1] * 40, "max_tokens": 25}).status == 400


def test_logits_that_are_not_finite_fail_the_request_and_suggest_bf16(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][ord("!")] = math.inf

    with Server(make_tiny_model(tmp_path, edit=poison)) as server:
        reply = server.post("/generate", {"prompt": "!", "n": 2})
        assert reply.status == 500
        assert "bf16" in reply.json()["error"]["message"]
        *tokens, last = server.stream("?", sse=True, **script([*b"a!b"]))
        assert (joined(tokens, "token_ids"), last["error"]["code"]) == ([*b"a!"], "not_finite")
        assert say(server, [*b"abc"]) == ("abc", 3, "length")
        server.wait_idle()


def test_sentencepiece_words_keep_their_spaces_after_a_prompt(test_data):
    model = test_data / "models/stories-h64"
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    with Server(model, {"workers": workers("both")}) as server:
        tokens = [vocabulary["▁the"], vocabulary["▁little"]]
        assert say(server, tokens) == (" the little", 2, "length")
