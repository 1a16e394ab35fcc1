"""The worker's client for MCP servers."""
