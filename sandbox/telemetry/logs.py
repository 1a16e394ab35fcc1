"""The log of a worker or an orchestrator: one JSON object on each line."""

import json
import logging
from datetime import UTC, datetime

# Every log record has these attributes. Any other came from the `extra` of the logging call.
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _JsonFormatter(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        """Return a record as JSON: its time, level, message, extra fields and any traceback.

        Extra fields that are None are left out.
        """
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        for key, value in vars(record).items():
            if key not in _STANDARD_ATTRIBUTES and value is not None:
                line[key] = value
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_to_stderr() -> None:
    """Write fumehood's log, from INFO up, to stderr as JSON lines with any extra fields."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fumehood").setLevel(logging.INFO)
