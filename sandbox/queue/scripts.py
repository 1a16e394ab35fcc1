"""Runs the functions of our Lua files as atomic steps in Redis.

A file defines `ops.NAME(a)`, where `a` holds the step's arguments by name. It may call the local
functions above it and in the files before it. The names of `keys.py` are Lua variables there.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from fumehood.sandbox.contract.tenant_names import qualify
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Command, Database

# None and False reach Lua as nil.
Argument = str | bytes | float | None

# Arguments with these names stand for a sandbox or a run.
_NAMES = ("sandbox", "source", "run")
_HERE = Path(__file__).parent
_STATEMENT_START = re.compile(r"^(?=local |function )", re.MULTILINE)
_FUNCTION_NAME = re.compile(r"(?:local )?function ([\w.]+)")
_CALLED_NAME = re.compile(r"(?<![\w.])([\w.]+)\(")
_COMMENT_LINE = re.compile(r"^ *--.*\n", re.MULTILINE)
# Every script starts with this.
_PRELUDE = """
local call = redis.call
local ops = {}
local clock
-- Return the time in milliseconds, which stays the same for a whole op.
local function now()
  clock = clock or call('TIME')
  return clock[1] * 1000 + math.floor(clock[2] / 1000)
end
local arguments = {}
for i = 1, #ARGV, 2 do arguments[ARGV[i]] = ARGV[i + 1] end
"""


class Script:
    """Runs the ops of some Lua files. Call it with an op's name and its named arguments."""

    def __init__(self, db: Database, *files: str | Path, tenant: str | None = None) -> None:
        """Take the Lua files in order, each by its path, or by its name if it is in this folder.

        With a `tenant`, the arguments in `_NAMES` are that tenant's own names for things.
        """
        self._tenant = tenant
        self._db = db
        self._files = files
        self._digests: dict[str, str] = {}

    def __call__(self, op: str, /, **arguments: Argument) -> Any:
        """Run an op and return its reply. An outage is waited out, as `Database.retry` does."""
        return self._db(*self.command(op, **arguments))

    def command(self, op: str, /, **arguments: Argument) -> Command:
        """Return an op as a Redis command, to be sent in one round trip with others."""
        if op not in self._digests:
            source = self._source_of(op)
            digest = hashlib.sha1(source.encode()).hexdigest()
            self._db.scripts[digest] = source
            self._digests[op] = digest
        names_and_values: list[Argument] = []
        for name, value in arguments.items():
            if self._tenant and name in _NAMES and isinstance(value, str):
                value = qualify(self._tenant, value)
            if value is not None and value is not False:
                names_and_values += (name, 1 if value is True else value)
        return ("EVALSHA", self._digests[op], 0, *names_and_values)

    @functools.cached_property
    def _statements(self) -> list[str]:
        """Return the top-level statements of all the files, in order and without comment lines."""
        source = "\n".join((_HERE / file).read_text() for file in self._files)
        return _STATEMENT_START.split(_COMMENT_LINE.sub("", source))

    def _source_of(self, op: str) -> str:
        """Return a script with only the functions that an op needs.

        Redis makes all of a script's functions each time that it runs, so unused ones cost time.
        """
        body = f"return ops.{op}(arguments)\n"
        needed = {f"ops.{op}"}
        # A function calls only earlier ones, so one pass from the end finds them all.
        for statement in reversed(self._statements):
            function = _FUNCTION_NAME.match(statement)
            if not function or function[1] in needed:
                body = statement + body
                needed.update(_CALLED_NAME.findall(statement))
        key_names = {name: key for name, key in vars(keys).items() if name.isupper()}
        key_names["NEWS"] = self._db.channel(keys.NEWS)
        variables = (f"local {name}='{key}' " for name, key in key_names.items() if name in body)
        return "".join(variables) + _PRELUDE + body
