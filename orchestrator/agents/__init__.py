"""An agent's definition: its settings, its tools, its MCP servers and its team."""
