"""The `chat` command's conversation and its prompt."""
