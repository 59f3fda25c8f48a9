"""What the build says to a toolchain that it cannot use, and what it installs."""

import os
import subprocess

import pytest

import harness
from harness import BUILD, ROOT, Server

# Answers as a toolkit does, and hands preprocessing to the C compiler.
NVCC = """#!/bin/sh
case $1 in
--version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
--list-gpu-code) printf 'sm_%s\\n' {cards} ;;
*) {{ echo '{first_line}' && cat; }} | cc -E -nostdinc -I "${{0%/*}}/../include" -x c - ;;
esac
"""
REFUSAL = "#error -- unsupported GNU version! The nvcc flag so-and-so can override this."


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def make_toolkit(home, release="13.0", first_line="", cublas=True, nccl=28):
    cards = "100 75 80 90"
    write(home / "bin/nvcc", NVCC.format(release=release, cards=cards, first_line=first_line))
    write(home / "include/nccl.h", f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {nccl}\n")
    write(home / "lib64/libcublasLt.so.13", "")
    if cublas:
        write(home / "include/cublasLt.h", "")


def make(folder, target, **variables):
    """Runs make with no setting but these, and with nothing left to fetch."""
    write(folder / "deps/build.ok", "")
    write(folder / "bin/g++", "")
    variables = {"BUILD": folder, "DEPS": folder / "deps", "CUDA_ARCH": "80"} | variables
    return subprocess.run(
        ["make", folder / target, *(f"{name}={value}" for name, value in variables.items())],
        cwd=ROOT,
        env={"PATH": f"{os.environ['PATH']}:{folder}/bin", "HOME": folder.resolve()},
        capture_output=True,
        text=True,
        check=False,
    )


def only_sentence(result):
    assert result.returncode == 2
    sentence, from_make = result.stderr.splitlines()
    assert from_make.startswith("make: ***")
    return sentence


@pytest.mark.parametrize(
    ("toolkit", "variables", "expected"),
    [
        ({"release": "11.8"}, {}, "is from CUDA 11.8, which is too old"),
        ({}, {"NVCC": "/nowhere/nvcc"}, "needs /nowhere/nvcc, which was not found"),
        ({}, {"CUDA_ARCH": "6.1"}, "sm_61 is older than sm_70"),
        ({}, {"CUDA_ARCH": "70 80"}, "cannot compile for sm_70: install CUDA 12,"),
        ({}, {"CUDA_ARCH": "80;120"}, "cannot compile for sm_120: install a newer one"),
        ({}, {"CUDA_ARCH": "native"}, '"native", which is no card'),
        ({"first_line": REFUSAL}, {}, "C++ compiler (unsupported GNU version!): name another"),
        ({"cublas": False}, {}, "cublasLt.h was not found"),
        ({"nccl": 9}, {}, "is 2.9, which is too old"),
        ({}, {"NCCL_HOME": "/nowhere"}, "NCCL_HOME is /nowhere, which has no include/nccl.h"),
    ],
)
def test_an_unusable_toolkit_or_card_gets_one_sentence(tmp_path, toolkit, variables, expected):
    make_toolkit(tmp_path / "cuda", **toolkit)
    result = make(tmp_path, "flags/cuda", CUDA_HOME=tmp_path / "cuda", **variables)
    assert expected in only_sentence(result)


@pytest.mark.parametrize(
    ("compiler", "expected"),
    [
        ("no-such-cc", "no-such-cc was not found"),
        ("cc -U__clang_major__ -U__GNUC__ -D__GNUC__=9", "is not gcc 11 or later"),
    ],
)
def test_an_unusable_compiler_gets_one_sentence(tmp_path, compiler, expected):
    assert expected in only_sentence(make(tmp_path, "flags/c", CUDA=0, CC=compiler))


def test_the_libraries_that_ranks_load_follow_cuda_home_and_nccl_home(tmp_path):
    cuda, nccl = tmp_path.resolve() / "cuda", tmp_path.resolve() / "nccl"
    make_toolkit(cuda)
    make_toolkit(nccl)
    write(nccl / "lib/libnccl.so.2", "")
    assert make(tmp_path, "flags/cuda", CUDA_HOME=cuda).returncode == 0
    assert (tmp_path / "cuda-links/nccl.h").readlink() == cuda / "include/nccl.h"
    cards = "sm_80, 9.0;100"
    result = make(tmp_path, "flags/cuda", CUDA_HOME="~/cuda", NCCL_HOME="~/nccl", CUDA_ARCH=cards)
    assert result.returncode == 0, result.stderr
    assert {link.readlink() for link in (tmp_path / "cuda-links").iterdir()} == {
        nccl / "include/nccl.h",
        nccl / "lib/libnccl.so.2",
        cuda / "lib64/libcublasLt.so.13",
    }
    flags = (tmp_path / "flags/cuda").read_text()
    for code in ("sm_80", "sm_90", "sm_100", "compute_100"):
        assert f",code={code} " in flags


def test_an_installed_copy_serves_after_it_is_moved(tmp_path, tiny_model, monkeypatch):
    fetched, system = tmp_path / "deps/libnccl.so.2", tmp_path / "cuda/libcublasLt.so.13"
    links = [tmp_path / library.name for library in (fetched, system)]
    for library, link in zip((fetched, system), links, strict=True):
        write(library, "")
        link.symlink_to(library)
    install = ["tools/install.sh", BUILD, tmp_path / "first place", *links]
    subprocess.run(install, cwd=ROOT, env=os.environ | {"DEPS": fetched.parent}, check=True)
    prefix = (tmp_path / "first place").rename(tmp_path / "second place")
    needs = subprocess.check_output(["ldd", prefix / "lib/stserve/stserve"], text=True)
    assert f"{prefix}/lib/stserve/lib/libuv.so" in needs
    assert f"=> {ROOT}/" not in needs.replace(str(prefix), "")
    assert not (prefix / "lib/stserve/lib" / fetched.name).is_symlink()
    assert (prefix / "lib/stserve/lib" / system.name).readlink() == system
    assert r"\-\-secret\-file" in (prefix / "share/man/man1/stserve.1").read_text()
    assert ".SS stctl status" in (prefix / "share/man/man1/stctl.1").read_text()
    assert "complete " in (prefix / "share/bash-completion/completions/stctl").read_text()

    monkeypatch.setattr(harness, "STSERVE", prefix / "bin/stserve")
    monkeypatch.setattr(harness, "STCTL", prefix / "bin/stctl")
    with Server(tiny_model) as server:
        assert server.request("POST", "/generate", {"prompt": "a", "max_tokens": 2}).status == 200
        assert "ready" in server.stctl("status")
