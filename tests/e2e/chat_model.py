"""Small chat templates, and a model that recites given replies, so that it can call tools."""

import itertools
import json
import random
import re

import numpy as np

from tiny_model import SPECIAL_TOKENS, make_tiny_model, tokenizer_json

# `cue` ends the prompt, and so picks a reciting model's reply.
_FRAME = """{{- bos_token }}
{%- if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
{%- if message.role == 'narrator' %}{{ raise_exception('no narrators, please') }}{% endif -%}
<|turn|>{{ message.role }} {{ message.content }}
{%- for call in message.tool_calls %}CALL{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant {{ cue }}{% endif %}"""
_HERMES_CALL = """<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>"""
PLAIN = _FRAME.replace("CALL", "")
HERMES = _FRAME.replace("CALL", _HERMES_CALL)
THINKING = HERMES.replace(
    "{{ message.content }}", "{{ (message.content or '').split('</think>')[-1] }}"
)
THINKING += "{% if opened %}<think>{{ '\\n' }}{% endif %}"


def add_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return folder


def _cut(text, taken, generator):
    """Short pieces of `text`'s bytes, none of which is in `taken`."""
    pieces, rest = [], text.encode()
    while rest:
        length = generator.randint(2, 4)
        while rest[:length] in taken and length < len(rest):
            length += 1
        piece, rest = rest[:length], rest[length:]
        while piece in taken:
            piece = pieces.pop() + piece
        taken.add(piece)
        pieces.append(piece)
    return pieces


def make_reciting_model(folder, replies, template, markers=()):
    """A model whose next token depends on the last alone.

    `replies` maps the last character of a prompt to the text that follows it; the key "" is for any
    other. Each of `markers` is a special token, which only one reply may hold, once.
    """
    tokenizer, generator = tokenizer_json(), random.Random(0)
    vocabulary = tokenizer["model"]["vocab"]
    letters = list(vocabulary)[:256]
    taken = {bytes(letters.index(letter) for letter in spelling) for spelling in vocabulary}
    chains = {}
    for cue, reply in replies.items():
        chain = chains[cue] = []
        for part in re.split(f"({'|'.join(map(re.escape, [*markers, '<|end|>']))})", reply):
            if part in markers:
                chain.append(part)
                continue
            for piece in _cut(part, taken, generator):
                chain.append("".join(letters[byte] for byte in piece))
                vocabulary[chain[-1]] = len(vocabulary)
        chain.append("<|end|>")
    specials = {name: len(vocabulary) + i for i, name in enumerate([*SPECIAL_TOKENS, *markers])}
    flags = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] = [flags | {"id": i, "content": name} for name, i in specials.items()]
    tokenizer["post_processor"]["special_tokens"]["<|begin|>"]["ids"] = [specials["<|begin|>"]]
    ids = vocabulary | specials

    def edit(tensors):
        for name, values in tensors.items():
            if "o_proj" in name or "down_proj" in name:
                values[:] = 0
        tensors["model.norm.weight"][:] = 1
        inputs, outputs = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        signs = np.random.RandomState(0).choice([-1.0, 1.0], inputs.shape)
        inputs[:], outputs[:] = signs[0], 0
        for cue, chain in chains.items():
            tokens = [ord(cue) if cue else 0, *(ids[name] for name in chain)]
            for token, following in itertools.pairwise(tokens):
                inputs[token] = signs[token]
                outputs[following] += signs[token] / 2

    size = (len(ids) // 64 + 1) * 64
    folder = make_tiny_model(folder, edit=edit, vocab_size=size, eos_token_id=specials["<|end|>"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return add_template(folder, template)
