"""Each way in which the lockdown refuses to start a sandbox."""

import pytest

from fumehood.orchestrator.local.redis_server import container_user
from fumehood.sandbox.container import lockdown
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Ceiling, Policy
from fumehood.tools import Failure

ENGINE = {
    "MemoryLimit": True,
    "SwapLimit": True,
    "PidsLimit": True,
    "CpuCfsQuota": True,
    "SecurityOptions": ["name=apparmor", "name=seccomp,profile=default"],
    "DefaultRuntime": "runc",
    "Runtimes": {
        "runc": {"path": "runc"},
        "crun": {"path": "/usr/bin/crun"},
        "gvisor": {"path": "/usr/local/bin/runsc"},
        "shim": {"runtimeType": "io.containerd.runsc.v1"},
        "runsc": {"path": "/usr/bin/runc"},
    },
}
GUEST = {
    "bash": True,
    "uid": 1000,
    "pid": 1,
    "CapBnd": "0" * 16,
    "Seccomp": "2",
    "SwapTotal": "9 kB",
}


@pytest.mark.parametrize(
    ("lack", "named"),
    [
        ({"MemoryLimit": False}, "a memory limit"),
        ({"PidsLimit": False}, "a process limit"),
        ({"CpuCfsQuota": False}, "a CPU limit"),
        ({"SecurityOptions": None}, "a seccomp profile"),
        ({"SecurityOptions": ["name=seccomp,profile=unconfined"]}, "a seccomp profile"),
    ],
)
def test_an_engine_that_cannot_enforce_a_limit_is_refused(lack, named):
    lockdown.check_engine(ENGINE)
    with pytest.raises(Failure, match=f"cannot enforce {named}, so"):
        lockdown.check_engine(ENGINE | lack)


@pytest.mark.parametrize(
    ("fact", "engine", "named"),
    [
        ({"blind": True}, {}, "its memory cannot be limited"),
        ({"sizes": {"/workspace": 1 << 40}}, {}, "because its folders have no quota."),
        ({"uid": 0}, {}, "because it runs as root."),
        ({"pid": 7}, {}, "because its guest is not PID 1."),
        ({"CapBnd": "00000000a80425fb"}, {}, "because it has capabilities."),
        ({"CapBnd": None}, {}, "because it has capabilities."),
        ({"Seccomp": "0"}, {}, "because it has no seccomp filter."),
        ({}, {"SwapLimit": False}, "because its swap cannot be limited."),
    ],
)
def test_a_container_whose_lockdown_did_not_take_hold_is_refused(fact, engine, named):
    lockdown.check_guest(GUEST, ENGINE, Policy())
    with pytest.raises(Failure, match=named):
        lockdown.check_guest(GUEST | fact, ENGINE | engine, Policy())


def test_root_gets_exactly_the_rights_that_packages_need():
    root = GUEST | {"uid": 0, "CapBnd": "00000000000000fb"}
    lockdown.check_guest(root, ENGINE, Policy(root=True))
    with pytest.raises(Failure, match="has capabilities"):
        lockdown.check_guest(root | {"CapBnd": "00000000002000fb"}, ENGINE, Policy(root=True))


def test_no_swap_limit_is_needed_where_there_is_no_swap():
    facts, engine = GUEST | {"SwapTotal": "0 kB"}, ENGINE | {"SwapLimit": False}
    assert lockdown.check_guest(facts, engine, Policy()) is None


def test_seccomp_is_waived_only_where_the_runtime_replaces_it():
    unfiltered = GUEST | {"Seccomp": "0"}
    for runtime in ("gvisor", "shim"):
        lockdown.check_guest(unfiltered, ENGINE, Policy(runtime=runtime))
        lockdown.check_guest(unfiltered, ENGINE | {"DefaultRuntime": runtime}, Policy())
    for runtime in ("runc", "crun", "runsc", "unheard-of"):
        with pytest.raises(Failure, match="no seccomp filter"):
            lockdown.check_guest(unfiltered, ENGINE, Policy(runtime=runtime))


@pytest.mark.parametrize("user", ["", "0", "0:0", "root", "someone"])
def test_an_image_never_chooses_root(user):
    image = {"Id": "x", "Config": {"User": user}}
    assert lockdown.container_options(Policy(), image, Layout(), ENGINE)[0]["user"] == "65534:65534"


@pytest.mark.parametrize(
    "asked",
    [
        {"memory": "3g"},
        {"disk": "3g"},
        {"cpus": 3},
        {"pids": 513},
        {"allow": "example.com"},
        {"image": "other"},
        {"runtime": "nvidia"},
        {"with": "numpy"},
    ],
)
def test_a_job_that_asks_for_more_than_the_ceiling_is_denied(asked):
    with pytest.raises(Failure, match=f"fumehood worker --{next(iter(asked))}") as refusal:
        Ceiling(image="fixed").grant(Policy.load(asked))
    assert refusal.value.code == "denied"


def test_an_unconfined_engine_is_asked_for_its_own_profile_where_it_has_one():
    desktop = ENGINE | {
        "SecurityOptions": ["name=seccomp,profile=unconfined"],
        "ServerVersion": "27.4.0",
    }
    lockdown.check_engine(desktop)
    _, host = lockdown.container_options(Policy(), {"Id": "x"}, Layout(), desktop)
    assert "seccomp=builtin" in host["security_opt"]


def test_what_podman_and_gvisor_cannot_keep_safe_is_refused():
    podman = ENGINE | {"BuildahVersion": "1.39", "CgroupVersion": "2", "CpuCfsQuota": False}
    lockdown.check_engine(podman)
    with pytest.raises(Failure, match="Rootless Podman"):
        lockdown.check_engine(podman | {"Rootless": True})
    with pytest.raises(Failure, match="for gVisor"):
        lockdown.check_policy(podman, Policy(runtime="gvisor"))
    with pytest.raises(Failure, match="ignore the runtime kata"):
        lockdown.check_policy(podman, Policy(runtime="kata"))
    with pytest.raises(Failure, match="out of root's reach"):
        lockdown.check_policy(ENGINE, Policy(runtime="gvisor", root=True))


def test_the_local_redis_is_the_containers_root_only_under_a_rootless_engine(monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 1000)
    assert container_user({"SecurityOptions": ["name=rootless"]}) == "0:0"
    assert container_user(ENGINE).startswith("1000:")
