"""The completion script, in bash itself."""

import re
import subprocess

import pytest

from harness import STCTL, run_stctl
from terminal import Terminal


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("completion") / "stctl"
    path.write_text(run_stctl("completion", "bash").stdout)
    return path


def offered(script, line):
    """What is offered at the end of `line`, which is cut into words as bash would."""
    words = re.findall(r"[=:]|[^ =:]+", line) + [""] * line.endswith(" ")
    call = 'set -u; . "$1"; COMP_LINE=$2; COMP_WORDS=("${@:3}"); COMP_CWORD=$(($# - 3)); _stctl'
    command = ["bash", "-c", call + '; echo "${COMPREPLY[*]}"', "-", script, line, STCTL, *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    return set(result.stdout.split())


def test_every_command_and_flag_of_the_help_is_offered_and_no_other(script):
    commands = re.findall(r"^  ([a-z]+) ", run_stctl("--help").stdout, re.MULTILINE)
    assert offered(script, " ") == set(commands) > {"top", "chat", "batch", "doctor"}
    for command in commands:
        text = run_stctl(command, "--help").stdout
        entries = re.findall(r"^  (--.*?)(?:  |$)", text, re.MULTILINE)
        described = set(re.findall(r"--[a-z-]+", " ".join(entries))) | {"--help"}
        assert offered(script, f"{command} --") == described, command
        assert f"stctl {command}" in text.partition("\nExample")[2]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--url http://127.0.0.1:1 --json do", {"doctor"}),
        ("doctor --device c", {"cpu", "cuda"}),
        ("doctor --device=", {"auto", "cpu", "cuda"}),
        ("doctor --device=cpu --ti", {"--timeout-s"}),
        ("cache ", {"flush"}),
        ("role --key-file=x w1 ", {"prefill", "decode", "both"}),
        ("generate --max-tokens ", set()),
        ("generate -- --", set()),
    ],
)
def test_values_and_operands(script, line, words):
    assert offered(script, line) == words


def test_tab_completes_workers_and_files_in_a_real_shell(script, server, tmp_path):
    (tmp_path / "my prompts.jsonl").touch()
    env = {"PATH": f"{STCTL.parent}:/usr/bin:/bin", "PS1": "$ ", "HISTFILE": "", "INPUTRC": "/"}
    with Terminal("bash", "--norc", env=env, columns=300) as terminal:
        terminal.type(f". {script}; cd {tmp_path}; echo $((6 * 7))!\n")
        terminal.wait_for("42!")
        terminal.type("stctl bat\t--conc\t2 my\t")
        terminal.wait_for("$ stctl batch --concurrency 2 my\\ prompts.jsonl")
        terminal.type(f"\x15stctl --url={server.url} rol\tw1\tp\t")
        terminal.wait_for("role w1 prefill")
