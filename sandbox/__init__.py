"""The worker's side. The files at this level are shared with callers."""
