"""The `service` tool, which starts, stops, lists and shows the logs of a sandbox's services."""

from fumehood.sandbox.contract.protocol import UseTool
from fumehood.sandbox.contract.services import ServiceSpec
from fumehood.sandbox.guest.messages import ServicesTask
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.lanes.service_starter import definition_of
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.result import NO_OUTPUT, ErrorCode, InvalidInput, Result
from fumehood.tools.text import readable


def use(attempt: Attempt, request: UseTool) -> Executed:
    """Do the action in the tool's input, which matches its schema. Raises `InvalidInput`."""
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    fields = dict(request.input)
    action = fields.pop("action")
    task = ServicesTask(op="services", action=action, declared=workspace.declared_services)
    if action != "list":
        if "name" not in fields:
            raise InvalidInput(f"The action {action} needs the name of a service.")
        task["name"] = fields["name"]
    if action == "start" and "command" in fields:
        task["definition"] = definition_of(ServiceSpec.parse(fields))
    elif action == "start" and fields.keys() != {"name"}:
        raise InvalidInput("To change a service's ready or cwd, give its command too.")
    end = attempt.run(task)
    notes = result_text.task_notes(end, attempt.policy)
    if end["stopped"]:
        code: ErrorCode = "cancelled" if end["stopped"] == "cancelled" else "timeout"
        why = "The call ended before the service had settled. The action list shows how it stands."
        return Executed(Result.failed(code, why), notes)
    # Of a long log, the end matters most.
    text = readable(end["head"])[-(request.limit - result_text.NOTES_ROOM) :]
    if end["exit_code"]:
        return Executed(Result.failed("tool_failed", text), notes)
    return Executed(Result(text or NO_OUTPUT, {"text": text}), notes)
