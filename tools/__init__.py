"""Tool schemas, validation, results, and the tools themselves."""

from fumehood.tools.decorator import ToolError, TransientError, tool
from fumehood.tools.result import Error, Failure, InvalidInput, Result
from fumehood.tools.typeschema import Field

__all__ = [
    "Error",
    "Failure",
    "Field",
    "InvalidInput",
    "Result",
    "ToolError",
    "TransientError",
    "tool",
]
