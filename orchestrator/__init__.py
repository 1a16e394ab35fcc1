"""The model loop, its journal, the client and the command line."""

from fumehood.orchestrator.box import Completed, Sandbox
from fumehood.orchestrator.client import Client
from fumehood.orchestrator.runs.handle import Outcome, Run
from fumehood.tools.result import Failure, InvalidInput, Result

__all__ = ["Client", "Completed", "Failure", "InvalidInput", "Outcome", "Result", "Run", "Sandbox"]
