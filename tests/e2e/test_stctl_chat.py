"""stctl chat, through a pipe and on a terminal."""

import json
import signal

import pytest

from chat_model import PLAIN, add_template
from harness import STCTL, Server, run_stctl, wait_until, workers
from scripted_server import ScriptedServer, event
from terminal import Terminal
from tiny_model import make_tiny_model

LEFT, UP, HOME, DELETE = "\x1b[D", "\x1b[A", "\x1bOH", "\x1b[3~"


def chunk(finish_reason=None, **delta):
    return event(choices=[{"delta": delta, "finish_reason": finish_reason}])


def counting(index, body):
    if body["messages"][-1]["content"] == "go on":
        return [chunk(content="half")] + [0.02, b": idle\n\n"] * 6000
    if body["messages"][-1]["content"] == "fail":
        return 400, [b'{"error": {"message": "too \\u001b[2J long"}}']
    return [chunk(content=f"reply {index}"), chunk("stop"), b"data: [DONE]\n\n"]


@pytest.fixture
def stand_in():
    with ScriptedServer() as scripted:
        scripted.script = counting
        yield scripted


def sent(stand_in):
    return [[message["content"] for message in body["messages"]] for _, _, body in stand_in.seen]


def test_a_conversation_is_what_the_route_gives_turn_by_turn(tmp_path):
    model = add_template(make_tiny_model(tmp_path), PLAIN)
    with Server(model, {"workers": workers("both")}) as server:
        messages, expected = [{"role": "system", "content": "Be é."}], []
        for question in ("one", "two"):
            messages.append({"role": "user", "content": question})
            body = {"messages": messages, "max_tokens": 12, "seed": 3, "temperature": 0.5}
            expected.append(server.post("/v1/chat/completions", body).json())
            messages.append(expected[-1]["choices"][0]["message"])
        flags = ["--system", "Be é.", "--max-tokens=12", "--seed=3", "--temperature=0.5", "--json"]
        result = run_stctl("chat", "--url", server.url, *flags, input="\ufeffone\r\n\r\ntwo")
    replies = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    assert [reply["content"] for reply in replies] == [turn["content"] for turn in messages[2::2]]
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == [
        reply["usage"]["prompt_tokens"] for reply in expected
    ]


def test_commands_change_what_is_sent(stand_in):
    lines = "a\nb\n/retry\n/undo\n/system S\n/etc/hosts\n/clear\n /exit\n/exit\nnever\n"
    result = run_stctl("chat", "--url", stand_in.url, input=lines)
    assert (result.returncode, result.stdout) == (0, "".join(f"reply {i}\n" for i in range(5)))
    assert sent(stand_in) == [
        ["a"],
        ["a", "reply 0", "b"],
        ["a", "reply 0", "b"],
        ["S", "a", "reply 0", "/etc/hosts"],
        ["S", " /exit"],
    ]


def test_undoing_a_message_that_got_only_a_thought_spares_the_turn_before(stand_in):
    thinks = [chunk("length", reasoning_content="hmm")]
    stand_in.script = lambda index, body: thinks if index in (1, 3) else counting(index, body)
    run_stctl("chat", "--url", stand_in.url, input="a\nb\n/undo\nc\nd\n/undo\n/undo\ne\n")
    assert sent(stand_in)[2::2] == [["a", "reply 0", "c"], ["a", "reply 0", "e"]]


@pytest.mark.parametrize(
    ("line", "status", "words"), [("fail", 1, "too \\x1b[2J long"), ("/claer", 2, "mean /clear")]
)
def test_from_a_pipe_an_error_ends_it(stand_in, line, status, words):
    result = run_stctl("chat", "--url", stand_in.url, input=f"a\n{line}\nb\n")
    assert (result.returncode, result.stdout) == (status, "reply 0\n")
    assert result.stderr.startswith("stctl: line 2: ")
    assert words in result.stderr


def test_a_thought_stays_out_of_stdout_and_a_cut_stream_fails(stand_in):
    stand_in.script = lambda *_: [chunk(reasoning_content="hmm"), chunk(content="so")]
    result = run_stctl("chat", "--url", stand_in.url, input="a\n")
    assert (result.returncode, result.stdout) == (1, "so\n")
    assert "hmm" in result.stderr
    assert "ended before the reply did" in result.stderr


def test_ctrl_c_ends_the_reply_and_an_error_ends_nothing(stand_in):
    with Terminal(STCTL, "chat", "--url", stand_in.url) as terminal:
        terminal.wait_for("Chatting with <b>scripted")
        for keys, shown in [
            ("go on\r", "half"),
            ("\x03", "(interrupted)"),
            ("fail\r", "too \\x1b[2J long"),
            ("next\r", "reply 2"),
        ]:
            terminal.type(keys)
            terminal.wait_for(shown)
        terminal.type("\x04")
        assert terminal.wait_for_exit() == 0
        assert terminal.is_as_found()
    assert sent(stand_in)[-1] == ["go on", "half", "next"]


def test_a_message_can_be_edited_recalled_and_pasted(stand_in):
    with Terminal(STCTL, "chat", "--url", stand_in.url, rows=12, columns=20) as terminal:
        wait_until(lambda: terminal.lines() and b"2004h" in terminal.output)
        terminal.type(f"x日本語 is wider than one row oops\x17é!{LEFT}\x7fe{HOME}{DELETE}")
        wait_until(lambda: "  han one row e!" in terminal.lines() and terminal.screen.cursor.x == 2)
        assert terminal.lines()[terminal.screen.cursor.y] == "> 日本語 is wider t"
        terminal.type(f"\r{UP}\x1b\rmore\r\x1b[200~a\r\n\tb\x07\x1b[201~\r")
        terminal.wait_for("reply 2")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait_for_exit() == -signal.SIGTERM
        assert terminal.is_as_found()
    first = "日本語 is wider than one row e!"
    assert sent(stand_in)[-1][::2] == [first, first + "\nmore", "a\n\tb"]


@pytest.mark.parametrize("env", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_a_models_control_sequences_are_shown_and_colour_can_be_refused(stand_in, env):
    attack = "\x1b]0;title\x07\x9b31m\r"
    stand_in.script = lambda *_: [chunk("stop", content=attack, reasoning_content=attack)]
    with Terminal(STCTL, "chat", "--url", stand_in.url, env=env) as terminal:
        terminal.type("a\n")
        wait_until(lambda: "\\x1b]0;title\\x07\\u009b31m\\x0d" in terminal.lines())
    assert terminal.screen.title == ""
    assert b"\x1b[0" not in terminal.output
    assert "TERM" not in env or b"\x1b" not in terminal.output
