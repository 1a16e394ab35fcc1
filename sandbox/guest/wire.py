"""The frames of the channel, as both ends know them: a kind, a number, a length, a payload."""

import struct

HEADER = struct.Struct(">BII")
MAX_FRAME = 4 * 1024 * 1024  # from the guest
CHUNK = 1024 * 1024

# To the guest. The number is the task's.
START = 1  # JSON: a task of messages.py
INPUT = 2  # empty at the end; but for a restore, each answers a WANT
CANCEL = 3

# From the guest.
WANT = 10  # asks for one INPUT, so that a slow reader never fills the guest's memory
STDOUT = 11
STDERR = 12
ANSWER = 13  # what a child wrote to descriptor 3
END = 14  # JSON: how the task ended
FILES = 15  # what a save found, as part of a `filestream`
PULSE = 16  # a long save or restore is getting on

# Proxy connections, in both directions. The number is the connection's.
NET_OPEN = 20  # holds the number of the task whose port it came to, or 0
NET_DATA = 21  # empty at the end; the next waits for NET_ACK
NET_ACK = 22
NET_CLOSE = 23
INWARD = 1 << 31  # the worker opens those with numbers from here on, by a task
NET_CHUNK = 256 * 1024

WORKSPACE = "/workspace"  # this and HOME are defaults; see `Layout`
HOME = "/home/sandbox"
RUNTIME = "/.fumehood"  # our own programs, where the image lacks them
SHARED_MEMORY = "/dev/shm"
RUN = "/run/fumehood"  # FIFOs, the command, and copies of long output
PROXY_PORT = 61080
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
