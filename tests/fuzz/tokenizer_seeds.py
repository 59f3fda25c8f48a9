"""Fills a folder with small tokenizers that use every component, each followed by a text."""

import itertools
import json
import sys
from pathlib import Path

TEXT = "<s>a cat  x y\n12 e\u0301é ▁ca't ﬁ 😀"
TOKENS = ["<s>", "<0xC3>", "<0xA9>", "▁", "Ġ", "c", "a", "t", "▁c", "at", "▁cat", "é"]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
BYTES = {"type": "ByteLevel", "add_prefix_space": True, "use_regex": True}
SPLIT = {"type": "Split", "pattern": {"Regex": r"(?i:'t)|[^\s\p{L}]+|\s+(?!\S)"}, "invert": False}
NORMALIZERS = [
    [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"}],
    [{"type": "NFKD"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}],
]
PRE_TOKENIZERS = [
    [METASPACE, {"type": "Digits", "individual_digits": True}],
    [SPLIT | {"behavior": "MergedWithNext"}, BYTES],
    [SPLIT | {"behavior": "Removed"}],
]
PIECES = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]
COMMON = {
    "added_tokens": [
        {"id": 0, "content": "<s>", "special": True, "rstrip": True},
        {"id": len(TOKENS), "content": "x y", "lstrip": True, "single_word": True},
    ],
    "post_processor": {
        "type": "TemplateProcessing",
        "special_tokens": {"<s>": {"ids": [0]}},
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    },
    "model": {
        "byte_fallback": True,
        "unk_token": "t",
        "vocab": {token: index for index, token in enumerate(TOKENS)},
        "merges": ["▁ c", ["a", "t"], "▁c at"],
    },
}

choices = itertools.product(NORMALIZERS, PRE_TOKENIZERS, [PIECES, [BYTES], [METASPACE]])
for index, (normalizers, pre_tokenizers, decoders) in enumerate(choices):
    file = COMMON | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    text = json.dumps(file, ensure_ascii=False, separators=(",", ":")) + "\0" + TEXT
    Path(sys.argv[1], f"seed-{index}").write_text(text, encoding="utf-8")
