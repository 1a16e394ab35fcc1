"""The user's files: into a sandbox, compared with what went in, and out again."""
