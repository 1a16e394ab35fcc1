"""Runs the `fumehood` command in a fork of a process that has already done its imports.

Those take most of a command's time, and the tests run about a thousand commands. The command still
gets a process of its own, with the arguments, variables, folder and pipes that it was given.

`preloaded.py serve SOCKET` is that process, and `preloaded.py run SOCKET ARGUMENTS...` stands in for
a command. It ends as the command does, and passes its pid on in the link SOCKET.OWN_PID.
"""

import json
import os
import socket
import sys

STANDARD_STREAMS = [0, 1, 2]


def run(path, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], STANDARD_STREAMS)
        request = {"arguments": arguments, "env": dict(os.environ), "cwd": os.getcwd()}
        server.sendall(json.dumps(request).encode() + b"\n")
        answers = server.makefile()
        os.symlink(answers.readline().strip(), f"{path}.{os.getpid()}")
        code = int(answers.readline())
    os.unlink(f"{path}.{os.getpid()}")
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def serve(path):
    import gc
    import select
    import signal

    import genai_prices.data  # noqa: F401

    from fumehood.orchestrator.__main__ import main
    from fumehood.orchestrator.cli import command_table
    from fumehood.orchestrator.client import client  # noqa: F401
    from fumehood.orchestrator.runs import loop, orchestrator_process  # noqa: F401
    from fumehood.sandbox.worker import worker_process  # noqa: F401

    command_table.sections()
    gc.freeze()  # Otherwise each fork would copy every page, just to look for garbage.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            become_the_command(caller)
            main()
        caller.close()


def become_the_command(caller):
    """Fork. The child returns as the caller's command, and the parent reports its pid and end."""
    _, streams, _, _ = socket.recv_fds(caller, 1, len(STANDARD_STREAMS))
    with caller.makefile() as lines:
        request = json.loads(lines.readline())
    if command := os.fork():
        caller.sendall(b"%d\n" % command)
        code = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
        caller.sendall(b"%d\n" % code)
        os._exit(0)
    caller.close()
    for stream, number in zip(streams, STANDARD_STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv = ["fumehood", *request["arguments"]]


if __name__ == "__main__":
    {"run": run, "serve": serve}[sys.argv[1]](*sys.argv[2:])
