"""A save holds every process still, and no write may come out shorter for it."""

import pytest

from tests.support.helpers import dialect, sh

SIZE = 3_000_000
# A child makes one large write. Its parent reads a little each time that a file tells it to.
SLOW_READER = f"""
import os, pty, random, signal, socket, sys, threading, time, tty
kind, call = sys.argv[1:]
data = random.Random(1).randbytes({SIZE})
if kind == "pipe":
    reader, writer = os.pipe()
elif kind == "socket":
    reader, writer = (end.detach() for end in socket.socketpair())
else:
    reader, writer = pty.openpty()
    tty.setraw(writer)
if not (child := os.fork()):
    os.close(reader)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    def meddle():
        while not os.path.exists("swap") and not os.path.exists("exec"):
            time.sleep(0.01)
        if os.path.exists("exec"):
            os.execlp("sh", "sh", "-c", "while :; do echo >>a; echo >>b; done")
        os.dup2(os.open("other", os.O_WRONLY | os.O_CREAT), writer)
        os.remove("swap")
    if call == "threaded":
        threading.Thread(target=meddle, daemon=True).start()
    if call == "writev":
        returned = os.writev(writer, [data[:9], b"", data[9:100_000], data[100_000:]])
    elif call == "send":
        returned = socket.socket(fileno=writer).send(data)
    else:
        returned = os.write(writer, data)
    print(returned, file=open("returned", "w"), flush=True)
    os._exit(0)
print(child, file=open("writer", "w"), flush=True)
received = b""
while len(received) < len(data):
    if os.path.exists("close"):
        os.close(reader)
        break
    if os.path.exists("some") or os.path.exists("all"):
        received += os.read(reader, 1 << 16)
        os.path.exists("some") and os.remove("some")
    else:
        time.sleep(0.01)
os.wait()
print(received == data, file=open("same", "w"), flush=True)
"""


def wait_for(box, name):
    return sh(box, f"until [ -s {name} ]; do sleep 0.02; done; cat {name}", timeout=15).strip()


@pytest.fixture
def held_writer(client):
    """Return a function that starts the slow reader, and has saves meet its writer several times."""
    with client.sandbox() as box:

        def start(kind, call="write"):
            box.write_bytes("slow_reader.py", SLOW_READER.encode())
            sh(box, f"python3 slow_reader.py {kind} {call} &")
            wait_for(box, "writer")
            for _ in range(3):
                sh(box, "touch some; while [ -e some ]; do sleep 0.02; done", timeout=15)
            return box

        yield start


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("pipe", "write"),
        ("pipe", "writev"),
        ("socket", "write"),
        ("socket", "send"),
        ("terminal", "write"),
    ],
)
def test_a_write_that_waits_for_room_ends_whole(held_writer, engine, kind, call):
    is_gvisor = dialect(engine).is_gvisor
    if is_gvisor and kind == "terminal":
        pytest.skip("gVisor's terminals take 128 KiB of a write at most, with or without a save")
    if is_gvisor and call == "writev":
        pytest.skip("under gVisor a writev returns early, as docs/checkpoints.md says")
    box = held_writer(kind, call)
    if not is_gvisor:
        # This signal has no handler, so it would not end the write of a thread that nobody traces.
        sh(box, "kill -WINCH $(cat writer)")
    sh(box, "touch all")
    assert wait_for(box, "returned") == str(SIZE)
    assert wait_for(box, "same") == "True"


@pytest.mark.parametrize("cause", ["kill -USR1 $(cat writer)", "touch close"])
def test_a_handler_or_an_error_still_ends_the_write(held_writer, cause):
    box = held_writer("pipe")
    sh(box, cause)
    assert 3 * 4096 < int(wait_for(box, "returned")) < SIZE


def test_the_rest_never_goes_to_another_file(held_writer):
    box = held_writer("pipe", "threaded")
    sh(box, "touch swap; while [ -e swap ]; do sleep 0.02; done", timeout=15)
    assert int(wait_for(box, "returned")) < SIZE
    assert box.read_bytes("other") == b""


def test_a_program_that_takes_a_writers_place_is_held_too(held_writer):
    box = held_writer("pipe", "threaded")
    sh(box, "touch exec")
    wait_for(box, "b")
    for _ in range(3):
        with box.fork() as copy:
            assert len(copy.read_bytes("a")) - len(copy.read_bytes("b")) in (0, 1)


def test_a_writer_can_be_killed(held_writer):
    box = held_writer("pipe")
    sh(box, "kill $(cat writer); touch close")
    assert wait_for(box, "same") == "False"


def test_python_prints_everything_between_many_saves(client):
    printer = "import os\nn = 0\nwhile not os.path.exists('end'): print('x' * 2999999); n += 1\n"
    with client.sandbox() as box:
        box.write_bytes("printer.py", f"{printer}print(n, file=open('lines', 'w'))".encode())
        sh(box, "python3 printer.py | wc -c >count &")
        for number in range(100):
            sh(box, f"echo {number} >changed")
        sh(box, "touch end")
        assert int(wait_for(box, "count")) == int(wait_for(box, "lines")) * SIZE > 0
