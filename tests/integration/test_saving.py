"""What a checkpoint holds, and what a new container says it lacks."""

import os
import random
import signal
import time

import pytest

from tests.support.fleet import until
from tests.support.helpers import dialect, sh
from tests.support.trees import MANY_FILES, snapshot

# Keeps files open and mapped from one call to the next, and acts only when it is told to.
HOLDER = b"""
import mmap, os
held = {}
while True:
    verb, slot, word = open("/dev/shm/ask").read().split()
    try:
        if verb in ("open", "map"):
            held[slot] = file = open(word, "r+b", 0)
            if verb == "map":
                held[slot] = mmap.mmap(file.fileno(), 0)
                file.close()
        elif verb == "close":
            held.pop(slot).close()
        elif isinstance(held[slot], mmap.mmap):
            held[slot][:1] = word[-1].encode()
        else:
            held[slot].write(word.encode())
    except (OSError, KeyError, ValueError):
        pass
    open("/dev/shm/done", "w").close()
"""
MAP_ONCE = "import mmap, sys; f = open(sys.argv[1], 'r+b'); mmap.mmap(f.fileno(), 0)[0] = {}"


@pytest.fixture(params=["scanned", "watched", "shared"])
def box(client, request):
    with client.sandbox(f"saving-{request.param}") as box:
        sh(box, MANY_FILES if request.param == "watched" else "true")
        if request.param == "shared":  # A sandbox that has been forked opens on a base.
            sh(box, "mkdir base; head -c 5M /dev/zero >base/large")
            box.fork().close()
            box.park()
        yield box
        box.remove()


def test_a_parked_sandbox_comes_back_whole(box, engine):
    size = "1G" if dialect(engine).is_gvisor else "1T"
    sh(box, f"truncate -s {size} sparse")
    sh(
        box,
        r"""mkdir -p empty a/b ~/.cache; echo x >a/b/f; ln a/b/f hard; ln -s /nowhere dangling; mkfifo pipe
        touch $'new\nline' $'\xff\xfe' -- -dash ~/home /tmp/tmp ~/.cache/kept; chmod 4711 hard; chmod 500 a/b
        echo end >>sparse; mkdir locked; echo secret >locked/f; chmod 0 locked/f locked
        touch -d 1960-01-01 old; touch gone; cd a""",
    )
    sh(box, "rm ../gone; head -c 9M /dev/urandom >large")
    before, used = snapshot(box), sh(box, "(cd ..; du -k sparse)")
    assert box.park() == []
    assert snapshot(box) == before
    look = "cd ..; du -k sparse; tail -c4 sparse; chmod 700 locked locked/f; cat locked/f"
    assert sh(box, look) == f"{used}end\nsecret\n"


def random_step(rng):
    def path():
        return "/".join(rng.choices("abc", k=rng.choice((1, 1, 2, 2, 3))))

    def file():
        return rng.choice(["", "", f"{path()}/"]) + rng.choice("xyz")

    a, b, f, g, slot, n = path(), path(), file(), file(), rng.randrange(3), rng.randrange(10**6)
    steps = {
        f"mkdir -p {a}; echo {n} >{a}/x": 5,
        f"echo {n} >{f}": 5,
        f"echo {n} >>{f}": 2,
        f"yes {n} | head -c 1200k >{f}": 1,
        f"echo {n} | dd of={f} bs=1k seek={n % 1500} conv=notrunc": 1,
        f"truncate -s {n} {f}": 1,
        f"rm -rf {a}": 1,
        f"rm {f}": 1,
        f"rm -rf {a}; echo {n} >{a}": 0.3,
        f"mv -T {a} {b}": 4,
        f"mv -T {a} t; mv -T {b} {a}; mv -T t {b}": 1,
        f"mv -T {a} /tmp/away; mv -T /tmp/away {b}": 0.5,
        f"mv {f} {g}": 2,
        f"ln -f {f} {g}": 3,
        f"ln {f} link; echo {n} >>link; rm link": 2,
        f"ln -sfT {b} {f}": 0.5,
        f"chmod {rng.choice((700, 755, 644))} {f}": 1,
        f"chmod {rng.choice((700, 755, 500))} {a}": 1,
        f"touch -h -d @{n} {rng.choice((a, f))}": 1,
        f"cp -aT {a} {b}": 1,
        f"cp -p {f} /dev/shm/r; tr 0-9 1-90 </dev/shm/r 1<>{f}; touch -r /dev/shm/r {f}": 1,
        f'python3 -c "{MAP_ONCE.format(65 + n % 26)}" {f}': 1.5,
        f"exec 7>>{f}": 1,
        f"echo {n} >&7": 1,
        f"tell {rng.choice(('open', 'map'))} {slot} {f}": 4,
        f"tell write {slot} {n}": 6,
        f"tell close {slot} -": 1,
        f"for i in {{1..9000}}; do : >b1; : >b2; done; echo {n} >>{f}; mv -T {a} {b}": 0.3,
    }
    return rng.choices(list(steps), list(steps.values()))[0]


@pytest.mark.parametrize("seed", [1, 2])
def test_the_restored_tree_always_equals_the_live_one(box, seed):
    rng, seen = random.Random(seed), []
    box.write_bytes("/tmp/holder.py", HOLDER)
    sh(
        box,
        "mkfifo /dev/shm/{ask,done}; tell() { echo $* >/dev/shm/ask; cat /dev/shm/done; }\n"
        "python3 /tmp/holder.py &",
    )
    for _ in range(150):
        command = "\n".join(random_step(rng) for _ in range(rng.randint(1, 3)))
        checkpoint = box.call("bash", {"command": command}).checkpoint
        if rng.random() < 0.12:  # seldom, since reading the files gives the next scan a hint
            seen.append((checkpoint, command, snapshot(box)))
    rng.shuffle(seen)
    for count, (checkpoint, command, live) in enumerate(seen):
        box.rewind(checkpoint)
        if count % 4 == 3:
            box.park()
        assert snapshot(box) == live, command
    assert len(seen) > 10


@pytest.mark.docker_exec
def test_a_burst_that_overflows_the_event_queue_loses_nothing(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, f"{MANY_FILES}; echo old >f")
    container = fleet.docker.containers.get(fleet.containers()[0])
    os.kill(guest := container.attrs["State"]["Pid"], signal.SIGSTOP)  # so it takes in no event
    burst = "cd /workspace; for i in {1..20000}; do : >many/$i; done; echo new >f"
    assert container.exec_run(["bash", "-c", burst])[0] == 0
    os.kill(guest, signal.SIGCONT)
    sh(box, "true")
    box.park()
    assert sh(box, "cat f; ls many | wc -l") == "new\n20000\n"


def test_writes_that_leave_the_times_alone_are_caught(box):
    sh(box, "echo aaaa >once; echo aaaa >held; echo aaaa >faked; sleep .1")
    mapper = "import mmap, os, sys, time; f = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0]\n"
    sh(box, f"python3 -c \"{mapper}m[:4] = b'bbbb'\" once")
    held = "m[0] = 98; open('/dev/shm/up', 'w')\nwhile not os.path.exists('/dev/shm/go'): time.sleep(.01)\nm[:4] = b'cccc'"
    sh(
        box,
        f'python3 -c "{mapper}{held}" held & until [ -e /dev/shm/up ]; do sleep .01; done; sleep .1',
    )
    sh(box, "sleep .1")
    sh(
        box,
        "touch /dev/shm/go; wait $!; cp -p faked /dev/shm/r; echo dddd >faked; touch -r /dev/shm/r faked",
    )
    with box.fork() as copy:
        assert copy.exec(["cat", "once", "held", "faked"]).stdout == b"bbbb\ncccc\ndddd\n"


def test_a_rewind_in_place_leaves_what_a_new_container_would_have(box):
    first = box.call("bash", {"command": "echo 1 >f; mkdir d; A=1"}).checkpoint
    before, bind = snapshot(box), "import socket; socket.socket(socket.AF_UNIX).bind('d/sock')"
    sh(box, f'echo 2 >f; A=2; cd d; cd ..; python3 -c "{bind}"; touch /dev/shm/x; sleep 99 &')
    guest = sh(box, "cut -d' ' -f22 /proc/1/stat")
    box.rewind(first)
    assert snapshot(box) == before
    seen = sh(box, "echo $A; ls /dev/shm; pgrep -c sleep; cut -d' ' -f22 /proc/1/stat")
    assert seen.startswith(f"1\n0\n{guest}[The sandbox was restored")


@pytest.mark.parametrize("reader", ["read", "grep", "glob", "read_bytes"])
def test_what_any_result_showed_outlives_its_worker(fleet, reader):
    worker, box = fleet.worker(), fleet.client.sandbox("x")
    sh(box, "(sleep .3; echo 42 >/tmp/t; mv /tmp/t out) &")
    time.sleep(0.3)
    inputs = {"read": {"file_path": "out"}, "grep": {"pattern": "42"}, "glob": {"pattern": "o*"}}

    def shown():
        if reader != "read_bytes":
            result = box.call(reader, inputs[reader])
            return result.success and ("42" in result.text or result.text.strip() == "out")
        try:
            return box.read_bytes("out")
        except FileNotFoundError:
            return False

    until(shown)
    worker.kill()
    fleet.worker()
    assert box.read_bytes("out") == b"42\n"


def test_readers_of_the_store_first_save_what_a_background_job_wrote(client, tmp_path):
    with client.sandbox() as box:
        sh(box, "(for n in 1 2 3; do sleep .5; touch $n; done; sleep 99) &")

        def exported():
            box.export(tmp_path)
            return (tmp_path / "1").exists()

        def listed():
            with box.changes() as changes:
                return {"path": "2", "status": "added"} in changes.summary()

        def forked():
            with box.fork() as copy:
                return not copy.exec(["ls", "3"]).exit_code

        assert until(exported) and until(listed) and until(forked)


def test_the_whole_state_of_the_shell_comes_back(client):
    show = """echo "$PWD $V $OUT ${PAGER-unset} ${list[1]} ${map[a b]} $n"; f; hi; umask; dirs
    shopt -q nullglob && ! shopt -q sourcepath && [[ -o pipefail && -o nounset ]] && echo options
    declare -p RO; trap -p USR1; ~/.cache/venv/tool"""
    with client.sandbox() as box:
        sh(
            box,
            r"""OUT=build; export V=$'two\nlines'; unset PAGER; list=(1 '2 3'); declare -A map=(['a b']=c)
            declare -i n=6*7; readonly RO='"$x'; shopt -s extglob
            f() { case x in @(x|y) | *) echo fn;; esac; }
            alias hi='echo alias' wait=false ls=false; umask 027; trap 'echo got' USR1; set -uo pipefail
            shopt -s nullglob; shopt -u sourcepath extglob; pushd /tmp; mkdir 'a b'; pushd 'a b'; IFS=,
            mkdir -p ~/.cache/venv; echo 'echo cached' >~/.cache/venv/tool; chmod +x ~/.cache/venv/tool""",
        )
        before = box.call("bash", {"command": show})
        assert (
            "build unset 2 3 c 42\nfn\nalias\n0027\n/tmp/a b /tmp /workspace\noptions"
            in before.text
        )
        box.park()
        assert sh(box, show) == before.text
        assert sh(box, "exit 3", "exit_status") and sh(box, show) == before.text


@pytest.mark.parametrize(
    ("setting", "undoing"),
    [
        pytest.param("ulimit -Sn 777", "ulimit -Sn $before", marks=pytest.mark.docker_exec),
        ("set -- ''", "shift"),
        ("trap 'echo failed' ERR", "trap - ERR"),
        ("trap : DEBUG", "trap - DEBUG"),
        ("trap : RETURN", "trap - RETURN"),
    ],
)
def test_a_setting_of_the_shell_that_is_not_kept_is_named(client, setting, undoing):
    with client.sandbox() as box:
        sh(box, f"before=$(ulimit -Sn); {setting}")
        assert box.call("bash", {"command": "(exit 7)"}).data["exit_code"] == 7
        (lost,) = box.park()
        assert "ulimit settings, positional parameters and ERR" in lost
        assert lost in sh(box, f"{setting}; {undoing}; set -o posix")
        assert box.park() == []


def test_a_new_container_alone_makes_no_checkpoint(client):
    with client.sandbox() as box:
        first = box.call("bash", {"command": "echo 1 >f; A=1; cd /tmp"}).checkpoint
        box.park()
        assert box.call("bash", {"command": "cat /workspace/f"}).checkpoint == first


def test_each_reader_is_told_once_what_a_new_container_lacks(client, cli):
    box, bind = client.sandbox("lacks"), "import socket; socket.socket(socket.AF_UNIX).bind('s')"
    sh(
        box,
        f'python3 -c "{bind}"; touch /dev/shm/x; exec 3>log; (sleep .2; echo late >f; sleep 99) &',
    )
    time.sleep(0.5)
    lost = box.park()
    assert len(lost) == 4
    assert box.read_bytes("f") == b"late\n"
    for told in (sh(box, "true"), cli("exec", "-s", "lacks", "true").stderr):
        assert all(clause in told for clause in lost)
        assert "background processes were lost" in told
    box.park()
    assert (sh(box, "true"), box.exec(["true"]).notes) == ("(no output)", [])
    box.remove()


def test_a_path_that_is_too_long_is_named_and_all_else_is_saved(box):
    deep = "python3 -c \"import os\nfor i in range(400): os.mkdir(n := f'deep-folder-{i + 1}'); os.chdir(n)\""
    text = sh(box, f"echo kept >f; {deep}; echo shown")
    assert text.startswith("shown\n[No checkpoint holds /workspace/deep-folder-1/")
    assert sh(box, "rm -r deep-folder-1") == "(no output)"

    sh(box, f"(sleep .2; {deep}; echo late >g) &")
    until(lambda: box.call("read", {"file_path": "g"}).success)
    assert "/workspace/deep-folder-1/" in box.park()[-1]
    assert "longer than 4,000 bytes" in (text := sh(box, "cat f g"))
    assert text.startswith("kept\nlate\n")


# The guest's fault point: while /dev/shm/slow exists, each step of a save takes 25 ms.
SLOW_GUEST = """
import os, time
_report_progress = report_progress
def report_progress():
    if os.path.exists("/dev/shm/slow"):
        time.sleep(0.025)
    _report_progress()
"""
IMPATIENT_WORKER = f"""
from fumehood.sandbox.container import bundle, session
session.STALL_SECONDS = 5
bundle._guest_sources()["fumehood.sandbox.guest.event_loop"] += {SLOW_GUEST!r}
"""


def test_a_slow_save_finishes_as_long_as_it_makes_progress(fleet, monkeypatch):
    """Every patience is cut to a few seconds, which the save outlasts."""
    monkeypatch.setattr("fumehood.orchestrator.service.backend.call_watch.OVERDUE_SECONDS", 9)
    fleet.worker(env=fleet.patched_with(IMPATIENT_WORKER))
    box, notes = fleet.client.sandbox("x"), []
    sh(box, "true")
    fleet.client.report = notes.append
    result = box.call("bash", {"command": "touch {1..480} /dev/shm/slow; echo shown"}, timeout=2)
    assert (result.content, len(result.changes), result.seconds > 11) == ("shown\n", 200, True)
    assert notes[0].startswith("saving the changes")


def test_the_index_of_many_files_is_not_charged_to_commands(client):
    with client.sandbox(memory="32m") as box:
        sh(box, "for d in {1..170}; do mkdir $d; (cd $d; touch {1..1000}); done")
        assert sh(box, "sleep .3; ls 1 | wc -l") == "1000\n"
        sh(
            box,
            "python3 -c 'x = bytearray(b\"x\") * 60_000_000; import time; time.sleep(9)'",
            "out_of_memory",
        )
        sh(box, "rm -r *")


def test_a_job_that_writes_and_ends_just_after_a_save_is_not_missed(box):
    """The job sees from its clock that it was held, and so acts at the moment that a save ends."""
    job = "import os, time\nwhile True:\n  t = time.time(); held = os.path.exists('/dev/shm/go')\n  if held and time.time() - t > .02: break\nopen('late{}', 'w').write('42')"
    for number in range(3):
        start = f'python3 -c "{job.format(number)}" & sleep .3'
        sh(box, f"{start}; head -c 30M /dev/urandom >r; touch /dev/shm/go")
        until(
            lambda: (
                box.exec(["sh", "-c", "head -c 9M /dev/urandom >r; pgrep -c python3"]).stdout
                == b"1\n"
            )
        )
        box.park()
    assert box.exec(["sh", "-c", "cat late*"]).stdout == b"42" * 3


def test_a_file_that_took_the_place_of_a_socket_survives_a_rewind(box):
    sh(box, "python3 -c \"import socket; socket.socket(socket.AF_UNIX).bind('s')\"")
    checkpoint = box.call("bash", {"command": "rm s; echo data >s"}).checkpoint
    sh(box, "touch other")
    box.rewind(checkpoint)
    assert box.read_bytes("s") == b"data\n"


def test_a_move_that_makes_a_saved_path_too_long_costs_only_that_path(box):
    sh(box, "mkdir a; (cd a; for i in {1..39}; do mkdir $(printf %0100d 0); cd 0*; done)")
    assert "No checkpoint holds" in sh(box, "echo kept >f; mv a $(printf %0100d 1)")
    box.park()
    assert box.read_bytes("f") == b"kept\n"


@pytest.mark.parametrize("change", ["rm b", "ln c d", "mv c b"])
def test_hard_links_to_files_that_have_long_been_quiet_come_back(box, change):
    sh(box, "echo 1 >a; ln a b; echo 2 >c; sleep 0.1")
    sh(box, "ln a x; rm x; sleep 0.1")  # This save finds every file's times settled.
    states = [(box.info().checkpoint, snapshot(box))]
    states.append((box.call("bash", {"command": change}).checkpoint, snapshot(box)))
    for checkpoint, files in (*states, *states):
        box.rewind(checkpoint)
        assert snapshot(box) == files
