"""The public name of the adapters for the Anthropic SDK's own loops."""

from fumehood.orchestrator.integrations.anthropic_sdk import async_tools, session_tools, tools

__all__ = ["async_tools", "session_tools", "tools"]
