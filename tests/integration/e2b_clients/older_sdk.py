"""Uses the server with the release of E2B's SDK that OpenAI's Agents SDK pins."""

import importlib.metadata

from e2b import Sandbox, SandboxQuery

assert importlib.metadata.version("e2b") == "2.31.0"
sandbox = Sandbox.create(metadata={"sdk": "older"})
sandbox.files.write("d/f", "text")
print(sandbox.commands.run("cat d/f").stdout)
command = sandbox.commands.run("head -1", background=True, stdin=True)
sandbox.commands.send_stdin(command.pid, "typed\n")
print(command.wait().stdout)
print(sandbox.files.list("d")[0].name)
print(len(Sandbox.list(SandboxQuery(metadata={"sdk": "older"})).next_items()))
sandbox.files.write("k", "kept")
sandbox.pause()
print(Sandbox.connect(sandbox.sandbox_id).files.read("k"))
sandbox.kill()
print(str(sandbox.is_running()).lower())
