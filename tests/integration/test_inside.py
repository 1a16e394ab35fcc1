"""Processes, terminals and ports beside the line of calls."""

import concurrent.futures
import hashlib
import json
import os
import signal
import socket
import subprocess
import urllib.request

import pytest
from websockets.sync.client import connect

from fumehood.orchestrator import Failure, InvalidInput
from tests.support.fleet import until
from tests.support.helpers import Terminal, sh

# Answers a WebSocket's greeting, and then sends each short frame back.
WEBSOCKET = r"""
import base64, hashlib, re, socket
server = socket.create_server(("127.0.0.1", 9000))
while True:
    peer, _ = server.accept()
    key = re.search(rb"Key: (\S+)", peer.recv(4096))[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
    peer.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: " + base64.b64encode(hashlib.sha1(key).digest()) + b"\r\n\r\n")
    while frame := peer.recv(4096):
        text = bytes(byte ^ frame[2 + n % 4] for n, byte in enumerate(frame[6:]))
        peer.sendall(bytes([frame[0], len(text)]) + text)
        if frame[0] == 0x88:
            break
    peer.close()
"""


def serve(box, command, port):
    sh(box, f"{command} &>/tmp/log & until (: </dev/tcp/127.0.0.1/{port}) 2>&-; do sleep .05; done")


def fetch(url):
    with urllib.request.urlopen(url, timeout=60) as reply:
        return reply.read()


def test_a_process_streams_both_ways_beside_calls_and_its_files_are_saved(box, background):
    data = os.urandom(20 << 20)
    with box.spawn(["sh", "-c", "tee copy; echo $WORD >&2; exit 3"], env={"WORD": "w"}) as process:
        process.stdin.write(b"first\n")
        assert process.stdout.readline() == b"first\n"
        assert (sh(box, "sleep .2; cat copy"), process.poll()) == ("first\n", None)
        sh(box, "sleep 100", "timeout", timeout=0.5)
        output = background(process.stdout.read)
        process.stdin.write(data)
        process.stdin.close()
        assert (process.wait(60), process.stderr.read(), output.result()) == (3, b"w\n", data)
    with box.fork() as copy:
        assert hashlib.sha256(b"first\n" + data).hexdigest() in sh(copy, "sha256sum copy")


def test_a_process_is_killed_with_its_children_and_a_lost_one_says_so(box):
    with box.spawn(["sh", "-c", "setsid sleep 771 & echo up; yes"]) as process:
        process.stdout.readline()
        with pytest.raises(TimeoutError):
            process.wait(0.1)
        process.kill()
        assert process.wait(30) == 137
    assert sh(box, "pgrep -cf 'sleep 77[1]' || true") == "0\n"
    with box.spawn(["no-such-program"]) as process:
        assert (process.wait(30), b"no-such-program" in process.stderr.read()) == (127, True)
    with box.spawn(["sh", "-c", "echo kept >f; echo up; sleep 100"]) as process:
        process.stdout.readline()
        box.park()
        with pytest.raises(Failure, match="lost"):
            process.wait(30)
    assert box.read_bytes("f") == b"kept\n"
    with pytest.raises(InvalidInput, match="argv"):
        box.spawn("ls -l")
    with pytest.raises(Failure, match="root"):
        box.spawn(["id"], user="0")


def test_attach_is_a_real_terminal_that_reaches_no_further_than_the_screen(box):
    sh(box, "mkdir deep; cd deep; export WORD=agents; echo 'x = 6; breakpoint()' >p.py")
    terminal = Terminal("attach", box.name)
    terminal.expect(b"sandbox:")
    for keys, shown in [
        (b"echo $WORD-${PWD##*/}; stty size\r", b"agents-deep\r\n30 100"),
        (b"python3 p.py\r", b"(Pdb)"),
        (b"p x * 7\r", b"42"),
        (b"c\r", b"sandbox:"),
        (b"touch f; rm -i f; echo answered-$?\r", b"remove regular"),
        (b"n\r", b"answered-0"),
        (b"sh -c 'echo sleeps-$#; exec sleep 1000'\r", b"sleeps-0"),
        (b"\x03", b"sandbox:"),
        (b"echo code-$?\r", b"code-130"),
        (rb"printf '\e]52;c;aGk=\a\e[?1049h\e[31mred-%s' shown" b"\r", b"\x1b[31mred-shown"),
        (b"until stty size | grep '^40 '; do sleep .1; done\r", b"done"),
    ]:
        terminal.type(keys)
        terminal.expect(shown)
    terminal.resize(40, 120)
    terminal.expect(b"40 120")
    assert sh(box, "ls") == "f\np.py\n"
    terminal.type(b"echo last >last; exit 4\r")
    assert (terminal.finish(), terminal.at_last) == (4, terminal.at_first)
    assert (b"\x1b]" in terminal.screen, b"\x1b[?1049l" in terminal.screen) == (False, True)
    with box.fork() as copy:
        assert sh(copy, "cat /workspace/deep/last") == "last\n"


def test_shell_has_a_terminal_in_a_copy_and_a_hung_one_can_be_left(cli, box):
    sh(box, "echo kept >f")
    terminal = Terminal("shell", box.name)
    terminal.expect(b"sandbox:")
    terminal.type(b"trap '' INT HUP; cat f; rm f; echo hangs-$?; sleep 1000\r")
    terminal.expect(b"kept\r\nhangs-0")
    terminal.type(b"\x1d")
    assert (terminal.finish(), terminal.at_last) == (137, terminal.at_first)
    assert sh(box, "cat f") == "kept\n"
    assert "needs a terminal" in cli("attach", box.name, code=2).stderr


def test_what_is_done_in_a_terminal_outlives_its_worker(fleet):
    worker, box = fleet.worker(), fleet.client.sandbox("visited")
    terminal = Terminal("attach", "visited", env=fleet.env)
    terminal.expect(b"sandbox:")
    terminal.type(b"echo typed >f; echo done-$?\r")
    terminal.expect(b"done-0")
    until(lambda: any(checkpoint.number for checkpoint in box.checkpoints()))
    worker.kill()
    fleet.worker()
    assert box.read_bytes("f") == b"typed\n"
    assert (terminal.finish(), terminal.at_last) == (125, terminal.at_first)
    assert b"was lost" in terminal.screen


def test_a_port_is_forwarded_from_a_remote_worker_with_websockets(shared_fleet):
    box, data = shared_fleet.client.sandbox("server"), os.urandom(5 << 20)
    box.write_bytes("big", data)
    box.write_bytes("echo.py", WEBSOCKET.encode())
    serve(box, "python3 -m http.server 8000 --bind 127.0.0.1", 8000)
    sh(box, "python3 -u echo.py &>/tmp/ws & until grep -q :2328 /proc/net/tcp; do sleep .05; done")
    command = ("forward", "--json", "server", "0:8000", "0:9000", "0:9")
    process = shared_fleet.spawn(["fumehood", *command], stdout=subprocess.PIPE)
    with process.stdout:
        web, echo, closed = (json.loads(process.stdout.readline()) for _ in range(3))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(fetch, [f"{web['url']}/big"] * 8)) == {data}
    with connect(f"ws://127.0.0.1:{echo['local']}", compression=None, proxy=None) as talk:
        for word in ("one", "two"):
            talk.send(word)
            assert talk.recv(30) == word
    with socket.create_connection(("127.0.0.1", closed["local"])) as nobody:
        assert nobody.recv(1) == b""
    assert "nothing in the sandbox listens on port 9" in process.log.read_text()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", web["local"]))
    assert sh(box, "ls /sys/class/net | grep -c eth || true") == "0\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130


def test_a_forward_goes_on_after_a_park_and_names_a_port_that_is_taken(box):
    sh(box, "echo page >index.html")
    with box.forward(8000, 0) as forward:
        for _ in range(2):
            serve(box, "python3 -m http.server 8000", 8000)
            assert fetch(forward.url) == b"page\n"
            box.park()
        with pytest.raises(InvalidInput, match=f"port {forward.port}"):
            box.forward(8000, forward.port)
    with pytest.raises(OSError, match="refused"):
        fetch(forward.url)


def test_the_model_can_drive_a_program_as_it_is_told(box):
    sh(box, "tmux new -d -s a python3")
    sh(box, "tmux send-keys -t a '6 * 7' Enter")
    until(lambda: "42" in sh(box, "tmux capture-pane -p -t a"))
