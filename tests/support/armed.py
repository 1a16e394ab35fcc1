"""The `fumehood` command with a fault point armed: `armed.py POINT die|hang TEXT ARGUMENTS...`."""

import os
import sys
import time

from fumehood.orchestrator.__main__ import main
from fumehood.sandbox.telemetry import faultpoints

point, effect, text = sys.argv[1:4]
del sys.argv[1:4]


def strike(detail):
    if text in detail and effect == "die":
        os._exit(9)
    if text in detail:
        time.sleep(999)


faultpoints.arm(point, strike)
main()
