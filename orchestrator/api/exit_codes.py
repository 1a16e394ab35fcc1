"""The exit codes of runs and commands that do not end well."""

FAILED = 1
# The run or the command was asked for wrongly, and so could not start.
BAD_USAGE = 2
OUT_OF_BUDGET = 3
# A command or a check ran out of time.
TIMED_OUT = 124
# The run failed through no fault of its own, as in an outage.
INFRASTRUCTURE = 125
# A shell exits with these codes if it cannot find or start a program.
NEVER_STARTED = (126, 127)
# The run or the command was interrupted or cancelled.
INTERRUPTED = 130

# A call that ends with one of these error codes has met an outage, and gives `INFRASTRUCTURE`.
OUTAGE_CODES = ("unavailable", "outcome_unknown")
