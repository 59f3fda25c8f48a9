"""A tokenizer that is only vocab.json and merges.txt, beside the one that transformers makes."""

import json
import re
import shutil

import pytest

from probe import Refused, probe
from test_tokenizer import assert_agrees
from tiny_model import VOCABULARY, make_tiny_model, split_tokenizer

transformers = pytest.importorskip("transformers")

NEXT = len(VOCABULARY)


def token(content, *on, **more):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, **flags, **dict.fromkeys(on, True), **more}


def old_token(content, *on):
    return token(content, *on, __type="AddedToken")


# The model's type, its tokenizer_config.json, and other files.
LAYOUTS = {
    "gpt2": ("gpt2", {}, {}),
    "opt": (
        "opt",
        {
            "add_bos_token": True,
            **{f"{role}_token": old_token("ing", "normalized") for role in ["bos", "eos", "unk"]},
            "pad_token": old_token("<pad>", "lstrip"),
        },
        {"special_tokens_map.json": {"pad_token": token("<pad>", "rstrip", "normalized")}},
    ),
    "qwen": (
        "qwen3",
        {
            "added_tokens_decoder": {
                str(NEXT + 2): token("<tool>", "lstrip", special=False),
                str(NEXT): token("<|endoftext|>", special=True),
                str(NEXT + 1): token("<|im_end|>", "rstrip", special=True),
            },
            "additional_special_tokens": ["<|im_end|>", "<new>"],
            "eos_token": "<|im_end|>",
            "unk_token": None,
            "add_prefix_space": False,
        },
        {"special_tokens_map.json": {"pad_token": "<ignored>"}},
    ),
    "by class": (
        "llama",
        {
            "tokenizer_class": "GPT2TokenizerFast",
            "add_prefix_space": True,
            "add_eos_token": True,
            "image_token": "<image>",
            "additional_special_tokens": ["<b>", "<c>"],
        },
        {"added_tokens.json": {"<b>": NEXT + 1, "x y": NEXT}},
    ),
}


def write_layout(folder, model_type, settings, files):
    split_tokenizer(make_tiny_model(folder, model_type=model_type), settings)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def assert_as_in_transformers(folder, count):
    reference = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    assert_agrees(folder, count, reference)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_agrees_with_transformers(tmp_path, name):
    assert_as_in_transformers(write_layout(tmp_path, *LAYOUTS[name]), 300)


def test_gpt2s_own_files_agree_with_transformers_with_either_line_end(test_data, tmp_path):
    shutil.copyfile(test_data / "tokenizers/gpt-2/tokenizer.json", tmp_path / "tokenizer.json")
    merges = split_tokenizer(tmp_path, {"tokenizer_class": "GPT2Tokenizer"}) / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", b"\r\n", 1000).rstrip())
    assert_as_in_transformers(tmp_path, 500)


@pytest.mark.parametrize(
    ("model_type", "files", "words"),
    [
        ("llama", {}, "is not supported; supported: GPT2Tokenizer, Qwen2Tokenizer"),
        ("gpt2", {"added_tokens.json": {"<x>": NEXT + 5}}, '"<x>" must have the id'),
        ("gpt2", {"vocab.json": {"a": "b"}}, 'the id of "a"'),
        ("gpt2", {"merges.txt": "a b"}, "vocab.json and merges.txt: model: merges[0] does not"),
    ],
)
def test_what_cannot_be_assembled_is_refused(tmp_path, model_type, files, words):
    with pytest.raises(Refused, match=re.escape(words)):
        probe("encode", write_layout(tmp_path, model_type, {}, files))


def test_a_byte_order_mark_before_the_merges_changes_nothing(tmp_path):
    merges = write_layout(tmp_path, *LAYOUTS["gpt2"]) / "merges.txt"
    expected = probe("encode", tmp_path, ["one two three"])
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes())
    assert probe("encode", tmp_path, ["one two three"]) == expected


def test_a_sentencepiece_model_alone_is_explained(tmp_path):
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(Refused, match=r"has neither tokenizer\.json nor .* call save_pretrained"):
        probe("encode", tmp_path)
