import re

import pytest

from tests.support.helpers import sh


def test_directory_variables_and_functions_carry_over(box):
    sh(box, "mkdir sub; cd sub; export E=1; plain=2; declare -a list=(3); greet() { echo hi$E; }")
    assert sh(box, "echo $PWD $plain ${list[0]}; greet") == "/workspace/sub 2 3\nhi1\n"


@pytest.mark.parametrize(
    "command",
    [
        "echo 'unclosed", "if true; then", "cat <<NEVER\ntext", "echo $(", "echo $((1/0))", "exit 9",
        "exec true", "exec >/dev/null 2>&1", "exec <&-", "set -euo pipefail; false", "echo ${nope?}",
        "kill -9 $$", "kill 0", "break", "return 4", "unset PATH; export PATH=/bin:/usr/bin",
        "printf() { :; }; export() { :; }", "set -C", "exec 231>&-", "trap 'echo bye' EXIT", "IFS=x", "IFS=0123456789", "set -r",
        "rm -rf /run/fumehood/*", "chmod 0 /run/fumehood", "cat /dev/zero >/run/fumehood/fill",
        "mkdir gone; cd gone; rmdir ../gone", "pkill -9 python; kill -9 -1", "kill -INT 1; kill -STOP 1",
    ],
)  # fmt: skip
def test_the_shell_works_after(shared_box, command):
    shared_box.call("bash", {"restart": True, "command": "echo kept >/workspace/f"})
    result = shared_box.call("bash", {"command": command}, 10)
    assert result.error is None or result.error.code == "exit_status"
    assert sh(shared_box, "false; cat /workspace/f; echo done >&2") == "kept\ndone\n"


def test_a_shell_that_exits_keeps_the_state_of_that_moment(box):
    assert box.call("bash", {"command": "cd /tmp; export A='x y'; exit 3"}).data["exit_code"] == 3
    assert sh(box, 'echo "$PWD $A"') == "/tmp x y\n"


def test_the_model_is_told_when_a_calls_own_state_was_lost(box):
    assert "from before this call" in sh(box, "cd /tmp; exec true")
    assert sh(box, "pwd") == "/workspace\n"


def test_restart_ends_processes_and_state_but_keeps_files(box):
    sh(box, "touch f; cd /tmp; export A=1; sleep 911 &")
    assert box.call("bash", {"restart": True}).success
    assert (
        sh(box, "echo $PWD[$A]; ls; pgrep -f 'sleep 91[1]' || echo none")
        == "/workspace[]\nf\nnone\n"
    )


def test_a_server_started_in_one_call_answers_in_a_later_one(box):
    sh(box, "echo served >index.html; python3 -m http.server 8000 &")
    assert sh(box, "curl -s --retry 9 --retry-all-errors localhost:8000") == "served\n"
    assert sh(box, "sleep .1 & wait; echo not stuck; kill %1", timeout=10).endswith("not stuck\n")


def test_a_noisy_background_job_neither_blocks_nor_leaks(box):
    sh(box, "(head -c 50M /dev/zero | tr '\\0' n; touch finished) &")
    assert sh(box, "until [ -e finished ]; do sleep .05; done; echo quiet", timeout=30) == "quiet\n"


def test_a_timeout_kills_every_kind_of_child_and_only_those(box):
    sh(box, "cd /tmp; export K=v; sleep 801 &")
    escapes = "setsid sleep 802 & (sleep 803 &); env -i nohup sleep 804 & (ulimit -Sm unlimited; sleep 805)"
    content = sh(box, f"python3 -c 'print(\"so far\")'; {escapes}", "timeout", timeout=1)
    assert "so far" in content
    assert "1 s" in content
    assert sh(box, "echo $PWD $K; pgrep -a sleep | cut -d' ' -f3") == "/tmp v\n801\n"


def test_timeout_ms_is_bounded_by_the_callers_timeout(box):
    assert "0.2 s" in box.call("bash", {"command": "sleep 9", "timeout_ms": 200}).error.message
    assert (
        "0.3 s" in box.call("bash", {"command": "sleep 9", "timeout_ms": 9000}, 0.3).error.message
    )


def test_stdin_is_empty_and_commands_arrive_exactly(box):
    assert sh(box, "cat; read line || echo end") == "end\n"
    payload = "\ttab !bang é \\n $x\r" + "y" * 300_000
    sh(box, f"cat >f <<'EOF'\n{payload}\nEOF")
    assert box.read_bytes("f") == f"{payload}\n".encode()


def test_output_becomes_plain_text(box):
    content = sh(box, r"printf 'a\xfe\0b \e[1;32mgreen\e[0m \e]0;title\a\n1%%\r99%%\r\n'")
    assert content == "a\ufffd\ufffdb green \n99%\n"
    assert sh(box, "true") == sh(box, "echo") == "(no output)"


def test_long_output_keeps_its_ends_and_can_be_paged(box):
    content = sh(box, "seq 200000")
    assert len(content) <= 30_000
    assert content.startswith("1\n2\n")
    assert content.endswith("200000\n")
    left_out, copy = re.search(
        r"\[([\d,]+) of 1,288,895 bytes left out.* in (\S+txt)", content
    ).groups()
    assert 1_258_895 < int(left_out.replace(",", "")) < 1_288_895
    assert (
        "100000\t100000"
        in box.call("read", {"file_path": copy, "view_range": [100000, 100001]}).content
    )


def test_the_copy_of_a_flood_is_bounded(client):
    with client.sandbox(max_output=5000) as box:
        content = sh(box, "yes é | head -c 200M; exit 2", "exit_status")
        assert len(content) <= 5000
        assert int(sh(box, "cat /run/fumehood/output-* | wc -c")) < 4.1 * 2**20


def test_live_output_arrives_before_the_result(box):
    seen = []
    box.call("bash", {"command": "echo one; sleep .5; echo two"}, on_output=seen.append)
    assert seen == [b"one\n", b"two\n"]
