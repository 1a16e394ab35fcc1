"""The frames of the channel, as both ends know them: a kind, a number, a length, a payload."""

import struct

# A frame starts with its kind, the number of its task or connection, and its payload's length.
HEADER = struct.Struct(">BII")
# A frame from the guest may have at most this many bytes.
MAX_FRAME = 4 * 1024 * 1024
# A task's input and output are moved in pieces of this many bytes.
CHUNK = 1024 * 1024

# These kinds go to the guest. The number is the task's.
START = 1  # The payload is a task of messages.py, as JSON.
INPUT = 2  # An empty one ends the input. Except in a restore, each answers a WANT.
CANCEL = 3

# These kinds come from the guest.
WANT = 10  # It asks for one INPUT, so that a slow reader never fills the guest's memory.
STDOUT = 11
STDERR = 12
ANSWER = 13  # The payload is what a child wrote to descriptor 3.
END = 14  # The payload says how the task ended, as JSON.
FILES = 15  # The payload is what a save found, as part of a `filestream`.
PULSE = 16  # It says that a long save or restore is making progress.

# These kinds carry proxy connections, in both directions. The number is the connection's.
NET_OPEN = 20  # The payload is the number of the task whose port was connected to, or 0.
NET_DATA = 21  # An empty one ends the data. The sender waits for a NET_ACK before the next.
NET_ACK = 22
NET_CLOSE = 23
# The worker opens the connections with numbers from here on, by way of a task.
INWARD = 1 << 31
# A NET_DATA frame carries at most this many bytes.
NET_CHUNK = 256 * 1024

# These two folders are defaults. A sandbox's `Layout` may name others.
WORKSPACE = "/workspace"
HOME = "/home/sandbox"
# This folder has our own programs, for an image that lacks them.
RUNTIME = "/.fumehood"
SHARED_MEMORY = "/dev/shm"
# This folder has the guest's FIFOs, the current command, and copies of long output.
RUN = "/run/fumehood"
# A sync leaves the user's new commits in this folder of the workspace, for the sandbox's own git.
INCOMING_COMMITS = ".git/fumehood/incoming"
PROXY_PORT = 61080
# Someone else's agent asks the model at this port of the loopback. In a NET_OPEN frame, the second
# number stands for that port in place of a task's.
MODEL_PORT = 61081
MODEL_LISTENER = (1 << 32) - 1
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
