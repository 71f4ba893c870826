"""Each command here would go on for far longer than the test waits for it to end."""

import signal

import psutil
import pytest

from tests.cli.program import start, with_command

PATIENCE = 30


def interrupt(process):
    try:
        process.send_signal(signal.SIGINT)
        output, error = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert error == b""
    assert process.returncode == 130
    return output


def start_interruptible(*words, **options):
    """A test run in the background inherits an ignored SIGINT, and the program would keep it."""
    return start(*words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)


LONG_NATIVE_CALL = """
import hashlib
def run(args):
    print("ready", flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
WAITING_FOR_A_THREAD = """
import concurrent.futures, time
def download():
    print("ready", flush=True)
    time.sleep(1000)
def run(args):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(download).result()
"""
SLOW_EXIT = """
import atexit, time
def linger():
    print("ready", flush=True)
    time.sleep(1000)
def run(args):
    atexit.register(linger)
    return 0
"""
TURNED_INTO_AN_ERROR = """
import time
def run(args):
    try:
        print("ready", flush=True)
        time.sleep(1000)
    except BaseException:
        raise ImportError("a native module failed to start")
"""
EVENT_LOOP = """
import asyncio, uvloop
async def spin():
    print("ready", flush=True)
    while True:
        pass
async def both():
    await asyncio.gather(spin(), asyncio.sleep(1000))
def run(args):
    uvloop.run(both())
"""


@pytest.mark.parametrize(
    "source",
    [LONG_NATIVE_CALL, WAITING_FOR_A_THREAD, SLOW_EXIT, TURNED_INTO_AN_ERROR, EVENT_LOOP],
    ids=["native call", "thread", "exit", "other error", "event loop"],
)
def test_ctrl_c_ends_a_command_whatever_it_is_doing(source):
    process = start_interruptible(program=with_command(source))
    assert process.stdout.readline() == b"ready\n"
    interrupt(process)


def test_ctrl_c_lets_a_command_clean_up_and_leaves_no_child():
    source = """
import subprocess, time
def run(args):
    try:
        print(subprocess.Popen(["sleep", "100"], start_new_session=True).pid, flush=True)
        time.sleep(1000)
    finally:
        print("cleaned up")
"""
    process = start_interruptible(program=with_command(source))
    child = psutil.Process(int(process.stdout.readline()))
    assert interrupt(process) == b"cleaned up\n"
    assert not child.is_running()


def test_ctrl_c_removes_the_socket_file_of_a_command_that_cannot_clean_up(tmp_path):
    source = """
import time
from ebbtide.config.server import ServerSettings
from ebbtide.server.http.sockets import bound_sockets
def run(args):
    with bound_sockets(ServerSettings(uds="socket")):
        try:
            print("ready", flush=True)
            time.sleep(1000)
        finally:
            time.sleep(1000)
"""
    process = start_interruptible(program=with_command(source), cwd=tmp_path)
    assert process.stdout.readline() == b"ready\n"
    assert (tmp_path / "socket").exists()
    interrupt(process)
    assert not (tmp_path / "socket").exists()


def test_ctrl_c_ends_generation(smol_135m):
    process = start_interruptible("generate", smol_135m, "One", "--ignore-eos", "--max-tokens=8000")
    assert process.stdout.read(1)
    interrupt(process)
