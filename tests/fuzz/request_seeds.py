"""Requests for every route; and beside the corpus, a tokenizer of bytes and a chat template."""

import json
import sys
from pathlib import Path

TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}<s>{{ message.role }} {% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ (message.content or '').replace('</think>', '</think> ') }}{% endfor %}
{%- if opened %}<think>{% endif %}{{ cue }}"""
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "seed": -1, "n": 2}
SAMPLING |= {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2}
SAMPLING |= {"logit_bias": {"7": 1}, "stop": ["zz"], "stop_token_ids": [1], "cache_salt": "s"}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "é"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "<think>a</think>b"},
]
FORMATS = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"response_format": {"type": "json_object"}, "return_token_ids": True},
    {"guided_json": json.dumps(SCHEMA), "max_completion_tokens": 9},
    {"guided_choice": ["a"], "return_tokens_as_token_ids": True},
    {"structured_outputs": {"choice": ["a"]}, "add_special_tokens": True},
    {"ignore_eos": True, "min_tokens": 1, "modalities": ["text"], "model": "m"},
]
CHATS = [
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": {"opened": True}},
    {"tools": TOOLS, "parallel_tool_calls": False, "logprobs": True, "top_logprobs": 2},
    {"continue_final_message": True, "include_reasoning": False, "documents": [{}]},
]
BODIES = [
    ("/generate", {"prompt": "a\0é", "logprobs": 1, **SAMPLING}),
    ("/v1/completions", {"prompt": ["a", "é<s>"], "echo": True, "logprobs": 2, **SAMPLING}),
    ("/v1/completions", {"prompt": [[1, 200]], "echo": True, "logprobs": 0, "max_tokens": 0}),
    *[("/v1/completions", {"prompt": [1], **more}) for more in FORMATS],
    *[("/v1/chat/completions", {"messages": MESSAGES, **more}) for more in CHATS + FORMATS],
    ("/tokenize", {"prompt": "a", "add_special_tokens": False}),
    ("/tokenize", {"messages": MESSAGES, "tools": TOOLS, "add_generation_prompt": False}),
    ("/detokenize", {"tokens": [200, 256], "skip_special_tokens": True}),
]
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
HEADS = [
    "GET /v1/models/%6d?a HTTP/1.1\nHost: [::1]:1\nX-Request-Id: a \n\nHEAD /health HTTP/1.0\n\n",
    "OPTIONS /generate HTTP/1.1\nOrigin: https://app.example\nAccess-Control-Request-Method: POST\n"
    "Access-Control-Request-Headers: a\n\n",
    "POST /admin/workers/w0/role HTTP/1.1\nAuthorization: Bearer a\nContent-Length: 2\n\n{}",
    "POST http://localhost/generate HTTP/1.1\nExpect: 100-continue\nTransfer-Encoding: chunked\n\n"
    'e;a=b\n{"prompt":"a"}\n0\nTrailer: t\n\n',
    "GET /admin/status HTTP/1.1\nHost: localhost\nOrigin: http://localhost\nConnection: close\n\n",
]


def write_model(folder):
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    tokenizer = {
        "added_tokens": [{"id": 256, "content": "<s>", "special": True}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(letters)}, "merges": []},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def main(corpus):
    write_model(corpus.parent / "model")
    seeds = [head.replace("\n", "\r\n") for head in HEADS]
    for path, body in BODIES:
        streamed = {**body, "stream": True, **(USAGE if path.startswith("/v1") else {})}
        seeds += [f"{path}\n{json.dumps(each)}" for each in (body, streamed)]
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
