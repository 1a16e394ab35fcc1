"""All that a checkpoint must bring back of a sandbox's files, as text."""

_SNAPSHOT = r"""cd /; set -- workspace tmp home/sandbox -mindepth 1
find "$@" -printf '%p %y %m %T@ %l' \( -type f -printf ' %s %n' -o -true \) -printf '\n' | LC_ALL=C sort
find "$@" -type f -size +0 -size -9999k -readable -exec md5sum {} + | LC_ALL=C sort"""

# Enough files that the guest listens for events rather than scan.
MANY_FILES = "mkdir -p /workspace/many; touch /workspace/many/{1..200}"


def snapshot(box):
    return box.exec(["bash", "-c", _SNAPSHOT]).stdout.decode(errors="backslashreplace").split("\n")
