"""Builds the default sandbox image as a worker would, unless it exists, and prints its name."""

import sys

from fumehood.sandbox.container import images
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools import Failure

try:
    images.prepare(Engine(), Policy(), lambda line: print(f"setup: {line}", file=sys.stderr))
except Failure as failure:
    sys.exit(f"setup: {failure}")
print(images.default_tag())
