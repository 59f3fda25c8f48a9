"""pytorch_model.bin gives the weights that safetensors gives, and nothing in it is ever run."""

import os
import re
import shutil
import zipfile

import pytest

from make_torch_files import FILES, FOLDER, MODEL
from probe import Refused, probe
from tiny_model import make_tiny_model
from torch_files import Call, Storage, legacy, tensor, zipped

WEIGHTS = "pytorch_model.bin"
WRITERS = [zipped, legacy]
SMALL = {"model_type": "gpt2", "n_embd": 8, "n_positions": 5}
STORAGE = Storage("FloatStorage", bytes(24))


@pytest.fixture
def folder(tmp_path):
    return make_tiny_model(tmp_path, layout="zip", **SMALL)


def assert_refused(folder, content, words):
    (folder / WEIGHTS).write_bytes(content)
    with pytest.raises(Refused, match=re.escape(words)):
        probe("weights", folder)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("layout", "shards"), [("zip", 1), ("zip", 3), ("legacy", 1), ("legacy", 2)]
)
def test_each_layout_gives_the_same_weights(tmp_path, layout, shards, dtype):
    expected = probe("weights", make_tiny_model(tmp_path / "a", dtype=dtype, **SMALL))
    ours = make_tiny_model(tmp_path / "b", dtype=dtype, layout=layout, shards=shards, **SMALL)
    assert probe("weights", ours) == expected
    assert probe("weights", make_tiny_model(ours, dtype=dtype, seed=1, **SMALL)) != expected


@pytest.mark.parametrize("name", FILES)
def test_what_pytorch_itself_saved_is_read(tmp_path, name):
    model = make_tiny_model(tmp_path, dtype="float32", **MODEL)
    expected = probe("weights", model)
    (model / "model.safetensors").unlink()
    shutil.copyfile(FOLDER / name, model / WEIGHTS)
    assert probe("weights", model) == expected


def test_an_archive_with_64_bit_sizes_is_read(folder):
    content = zipped({"wte.weight": tensor(STORAGE, 0, [2, 3], [3, 1])}, wide=True)
    assert b"PK\6\6" in content
    content = content[:-6] + b"\xff" * 4 + content[-2:]  # the directory's 32-bit offset
    assert_refused(folder, content, "the weights lack transformer.wte.weight")


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_calls_anything_else_is_refused_and_not_run(folder, write, protocol):
    marker = folder / "made"
    state = {"a": tensor(STORAGE, 0, [6], [1]), "b": Call(os.mkdir, (str(marker),))}
    assert_refused(folder, write(state, protocol), "asks for posix.mkdir, but only plain tensors")
    assert not marker.exists()


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (tensor(STORAGE, 1, [2, 3], [3, 1]), "a: it reaches past the end of its storage"),
        (tensor(STORAGE, 7, [0], [1]), "past the end"),
        (tensor(STORAGE, 0, [5], [2**62]), "past the end"),  # 0 modulo 2^64
        (tensor(STORAGE, 5, [2], [-1]), "not a plain tensor"),
        (tensor(STORAGE, 0, [2, 3], [1]), "not a plain tensor"),
        (tensor(STORAGE, 0, [1] * 9, [1] * 9), "not a plain tensor"),
        ({"b": tensor(STORAGE, 0, [6], [1])}, "not a model's state dict"),
        (1.5, "it holds no tensor"),
    ],
)
def test_a_tensor_that_lies_is_refused(folder, write, value, words):
    assert_refused(folder, write({"a": value}), words)


@pytest.mark.parametrize("write", WRITERS)
def test_damaged_files_are_explained(folder, write):
    whole = write({"transformer.wte.weight": tensor(Storage("ByteStorage", b"ab"), 0, [2], [1])})
    assert_refused(folder, whole, "is of type U8; use weights in F32, F16 or BF16")
    for length in [*range(20, len(whole), 61), len(whole) - 1]:
        assert_refused(folder, whole[:length], "truncated")


def test_other_files_are_explained(folder):
    state = {"a": tensor(STORAGE, 0, [6], [1])}
    assert_refused(folder, zipped(state, compression=zipfile.ZIP_DEFLATED), "is compressed")
    assert_refused(folder, zipped(state).replace(b"little", b"big   "), "it is big-endian")
    assert_refused(folder, zipped(state).replace(b"data/0", b"data/1"), "its storage is missing")
    assert_refused(folder, legacy(state) + b"!", "1 bytes follow the last tensor")
    assert_refused(folder, b"<!DOCTYPE html>", "not in either of PyTorch's formats")
