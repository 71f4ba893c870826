"""`ebbtide chat` and `ebbtide top` through a pseudo-terminal, as at a keyboard."""

import contextlib
import os
import re
import socket
import stat

import pexpect
import pytest

from ebbtide.cli import main
from tests.cli.program import EBBTIDE
from tests.server.servers import PATIENCE, Server, wait_until

KEY = "sesame"
UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"
READY = "\x1b[?2004h"  # the editor turns bracketed paste on as it starts to read
ENDLESS = ("--ignore-eos", "--max-tokens", 30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_llama):
    flags = ("--served-model-name", "tiny", "--api-key", KEY, "--enable-log-requests")
    with Server(tmp_path_factory.mktemp("terminal"), long_llama, *flags) as server:
        server.headers = {"x-api-key": KEY}
        yield server.ready()


@pytest.fixture
def terminal(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*words):
            environment = {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path), "EBBTIDE_API_KEY": KEY}
            command = [*EBBTIDE, *map(str, words)]
            child = pexpect.spawn(
                command[0], command[1:], PATIENCE, env=os.environ | environment, encoding="utf-8"
            )
            child.delaybeforesend = None
            stack.callback(child.close, force=True)
            return child

        yield start


def status_after(child, keys):
    child.send(keys)
    child.expect(pexpect.EOF)
    return child.wait()


def questions(server):
    """The user's messages in each prompt that the server has been sent."""
    prompts = re.findall(r"prompt '(.*)', sampling", server.log)
    return [re.findall(r"user\\n(.*?)<\|im_end", prompt) for prompt in prompts]


def test_editing_pasting_and_history_make_the_messages_that_are_meant(terminal, server, tmp_path):
    def asked_after(keys):
        before = len(questions(server))
        chat.send(keys)
        chat.expect_exact(READY)
        return [each[-1] for each in questions(server)[before:]]

    chat = terminal("chat", "--url", server.url, "--max-tokens", 2)
    chat.expect_exact(READY)
    assert asked_after(f"ide{LEFT * 3}t\r") == ["tide"]
    assert asked_after(f"{UP}s\r") == ["tides"]
    assert asked_after("\x1b[200~one\rtwo\r/exit\x1b[201~\r") == [r"one\ntwo\n/exit"]
    assert asked_after("one\r\ntwo\r\n\r\nthree\r\n") == [r"one\ntwo\n\nthree"]
    assert asked_after(f"ebb{ALT_ENTER}and\\\rflow\r") == [r"ebb\nand\nflow"]
    assert len(questions(server)[-1]) == 5
    assert asked_after("/hlep\r") == []
    assert "no command /hlep" in chat.before
    assert asked_after("/help\r") == []
    assert "/clear" in chat.before
    assert asked_after("unsent\x03") == []
    assert asked_after("/clear\r") == []
    assert asked_after("last\r") == ["last"]
    assert questions(server)[-1] == ["last"]
    assert status_after(chat, "\x04") == 0

    history = tmp_path / "ebbtide" / "chat_history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    chat = terminal("chat", "--url", server.url, "--max-tokens", 2)
    chat.expect_exact(READY)
    assert asked_after(f"{UP}\r") == ["last"]
    assert status_after(chat, "/exit\r") == 0


@pytest.mark.parametrize("is_remote", [False, True])
def test_ctrl_c_stops_only_the_reply(terminal, server, long_llama, tmp_path, is_remote):
    model = ("--url", f"{server.url}/v1") if is_remote else (long_llama,)
    chat = terminal("chat", *model, *ENDLESS, "--no-history")
    for _ in range(2):
        chat.expect_exact(READY)
        chat.send("Go on\r")
        chat.expect(r"(?s)\x1b\[\?2004l.{300}")
        chat.sendintr()
        chat.expect_exact("[stopped")
    chat.expect_exact(READY)
    # Longer than the watchdog, which ends other commands, would wait.
    assert chat.expect([pexpect.EOF, pexpect.TIMEOUT], timeout=1) == 1
    if is_remote:
        server.wait_until_idle()
        assert questions(server)[-1] == ["Go on", "Go on"]
    assert status_after(chat, "\x04") == 0
    assert not (tmp_path / "ebbtide").exists()


def test_a_server_gives_what_the_same_model_gives_here(server, long_llama, capsys):
    flags = ["--seed", "3", "--max-tokens", "12", "--system", "Be brief.", "-q", "Hello"]
    assert main(["chat", str(long_llama), *flags]) == 0
    local = capsys.readouterr().out
    assert main(["chat", "--url", server.url, "--api-key", KEY, *flags]) == 0
    assert capsys.readouterr().out == local


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--api-key wrong", 1, "another API key"),
        (f"--api-key {KEY} --model-name other", 1, "This server has 'tiny'"),
        ("--max-model-len 64", 2, "--max-model-len does nothing with --url"),
        ("-q int8", 2, "--quantization does nothing with --url"),
    ],
)
def test_a_chat_with_a_server_says_what_is_wrong(server, capsys, flags, status, cause):
    assert main(["chat", "--url", server.url, "--quick", "Hello", *flags.split()]) == status
    assert cause in capsys.readouterr().err


def test_a_server_that_is_not_there_gets_one_line(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["chat", "--url", f"127.0.0.1:{unused.getsockname()[1]}", "-q", "Hi"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "Is the server running?" in line


def test_q_leaves_top_and_gives_the_terminal_back(terminal, server):
    top = terminal("top", "--base-url", server.url, "--interval", "1h")
    top.expect("q quits")
    assert not top.getecho()
    top.send("xq")
    top.expect_exact("\x1b[?1049l")  # the screen that it took
    wait_until(top.getecho, "the terminal to echo again")
    assert top.wait() == 0
