"""What each kind of sandbox costs, beside the default."""

import contextlib

import docker

from bench.measure import echo, race, show, stack, timed

_LIMITS = ("--disk", "40g", "--root")


def _kinds() -> dict[str, dict[str, object]]:
    """On an engine that has gVisor and starts it by default, the default kind is the other one."""
    if docker.from_env().info()["DefaultRuntime"] == "runsc":
        return {"default": {"runtime": "runc"}, "gVisor": {"runtime": "runsc"}}
    return {
        "default": {},
        "on disk": {"disk": "40g"},
        "root": {"root": True},
        "cached set-up": {"setup": "echo made >/opt/made", "setup_allow": []},
    }


def kinds() -> None:
    """A warm call, a start with no pool, and an idle sandbox's memory."""
    with stack() as fleet, contextlib.ExitStack() as boxes:
        found = _kinds()
        fleet.worker(*_LIMITS)
        calls, starts, memory = {}, {name: [] for name in found}, {}
        for name, policy in found.items():
            echo(box := boxes.enter_context(fleet.client.sandbox(**policy)))
            calls[name] = (lambda box=box: echo(box), 50)
            new = fleet.containers(all=False)[0]  # Docker lists the newest first.
            stats = fleet.docker.api.stats(new, stream=False, one_shot=True)
            memory[name] = stats["memory_stats"]["usage"] / 2**20
        show(race(calls), "default")
        for _ in range(10):
            for name, policy in found.items():
                with contextlib.ExitStack() as undo:
                    starts[name].append(
                        timed(
                            lambda p=policy, u=undo: echo(
                                u.enter_context(fleet.client.sandbox(**p))
                            )
                        )
                    )
        show(starts, "default")
        print(
            "MiB by its cgroup:", ", ".join(f"{name} {size:.1f}" for name, size in memory.items())
        )
