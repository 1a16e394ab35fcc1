"""All that differs between other people's agents. It is the [program] table of an agent's file."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.models import Model, parsed_by
from fumehood.sandbox.config.settings import Maker
from fumehood.sandbox.config.values import command, quoted, refuse_unknown, strings, text
from fumehood.tools.result import InvalidInput

_Script = Annotated[str, parsed_by(command)]
_Text = Annotated[str, parsed_by(text)]
_Strings = Annotated[tuple[str, ...], parsed_by(strings)]


class AgentProgram(Model):
    """How to install and run one agent, and how to read what it asks of the model.

    The scripts are for `sh`. They get `arguments` as "$@", and any --model as $FUMEHOOD_MODEL.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    title: _Text
    # The program may ask the APIs of these makers.
    makers: Annotated[tuple[Maker, ...], parsed_by(strings), pydantic.Field(min_length=1)] = (
        "anthropic",
        "openai",
    )
    # These steps of a set-up come first and see no input, so all projects share their cache.
    install: _Strings = ()
    # This runs before each of the four scripts below, in the same shell.
    prepare: _Script | None = None
    # A headless program gets its prompt on stdin. On a terminal, it is the last argument.
    start: _Script = 'exec "$@"'
    start_in_terminal: _Script | None = None
    # These go on with the conversation that the sandbox's files have.
    resume: _Script | None = None
    resume_in_terminal: _Script | None = None
    arguments: tuple[str, ...] = ()
    # The user's instructions, commands and skills are at these paths below the home folder.
    personal_files: _Strings = ()
    # The program keeps its conversation in this folder below the home folder. A checkpoint waits
    # until that has a line which matches the pattern for a result or a reply, with {id} filled in.
    sessions: _Text | None = None
    saved_result: _Text | None = None
    saved_reply: _Text | None = None
    # A request with one of these headers is a sub-agent's, and no turn of the conversation.
    subagent_headers: _Strings = ()
    # If true, neither is a request that offers the model no tools, such as one for a title.
    turns_have_tools: bool = False
    # A request whose last message starts with one of these is made on the side, and is no turn.
    aside_prefixes: _Strings = ()
    # Text that starts with one of these was added by the program, and not typed by the user.
    own_prefixes: _Strings = ()
    # If true, a headless program prints nothing that the turns do not show.
    is_quiet: bool = False

    @property
    def is_told_its_model(self) -> bool:
        """Return whether the scripts pass --model on. If not, it goes into each request."""
        scripts = (self.prepare, self.start, self.start_in_terminal, *self.arguments)
        return any("FUMEHOOD_MODEL" in (script or "") for script in scripts)

    def script(self, has_terminal: bool, has_conversation: bool) -> str:
        """Return the whole script that starts the program, or that resumes its conversation."""
        headless, in_terminal = self.start, self.start_in_terminal
        if has_conversation and self.resume:
            headless, in_terminal = self.resume, self.resume_in_terminal
        chosen = in_terminal if has_terminal and in_terminal else headless
        return f"{self.prepare or ''}\n{chosen}"


def parse_program(value: Any, name: str) -> AgentProgram:
    """Return the program that a table describes. Raises `InvalidInput`."""
    if isinstance(value, AgentProgram):
        return value
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{name} must be a table, not {quoted(value)}")
    table = userfiles.normal_keys({str(key): field for key, field in value.items()})
    refuse_unknown(table, AgentProgram.model_fields)
    return AgentProgram.parse(table)
