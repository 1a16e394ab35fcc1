"""Whether this process can ask the model. It is apart from `api`, which is slow to import."""

import os

from fumehood.sandbox import settings

NO_KEY = "There is no model key. Set ANTHROPIC_API_KEY, or try `fumehood demo`, which needs none."


def has_model_key() -> bool:
    return bool(settings.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN"))
