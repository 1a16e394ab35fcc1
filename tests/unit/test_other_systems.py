"""What other kernels and engines answer, from their documentation, and what is made of that."""

import errno
import fcntl
import os
import sys

import pytest

from fumehood.sandbox.config import disk
from fumehood.sandbox.container import diagnosis
from fumehood.sandbox.contract import filestream


@pytest.mark.parametrize(
    ("engine", "complaint", "cure"),
    [
        (
            {},
            'cannot enter cgroupv2 "/sys/fs/cgroup/docker" with domain controllers',
            "systemd=true",
        ),
        ({}, "openat2 /sys/fs/cgroup/docker/x/memory.max: no such file", "--cgroupns=private"),
        ({"SecurityOptions": ["name=rootless"]}, "pids.max: no such file", "Delegate="),
        ({"SecurityOptions": ["name=rootless"]}, "shm_rmid_forced: permission denied", "kernel"),
        ({"DockerRootDir": "/var/snap/docker/common"}, "exec: operation not permitted", "snap"),
        ({"SecurityOptions": ["name=selinux"]}, "Permission denied", "ausearch"),
        ({}, "no matching manifest for linux/arm64/v8", "DOCKER_DEFAULT_PLATFORM"),
        ({}, "exec /bin/sh: exec format error", "DOCKER_DEFAULT_PLATFORM"),
    ],
)
def test_an_engines_complaint_gets_its_cure(engine, complaint, cure):
    assert cure in diagnosis.cure_for(engine, complaint)


def test_no_cure_is_guessed_for_a_plain_refusal():
    assert diagnosis.cure_for({}, "permission denied") == ""


def test_a_sparse_file_is_whole_where_seek_data_skips_the_data_that_it_starts_in(
    tmp_path, monkeypatch
):
    real_seek = os.lseek

    def seek_as_on_a_mac(fd, offset, how):
        if how == os.SEEK_DATA:
            offset = real_seek(fd, offset, os.SEEK_HOLE)
        return real_seek(fd, offset, how)

    with open(path := tmp_path / "sparse", "wb") as file:
        for offset in (0, 40 << 20):
            file.seek(offset)
            file.write(os.urandom(3 << 20))
        file.truncate(64 << 20)
    monkeypatch.setattr(os, "lseek", seek_as_on_a_mac)
    copy = bytearray(64 << 20)
    with open(path, "rb") as file:
        for offset, data in filestream.blocks_of(file.fileno(), path.stat()):
            copy[offset : offset + len(data)] = data
    assert copy == path.read_bytes()


@pytest.mark.parametrize(
    ("refusal", "calls"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"])]
)
def test_a_mac_is_asked_to_flush_the_drives_cache(monkeypatch, refusal, calls):
    made = []

    def full_sync(fd, command):
        made.append("full" if command == fcntl.F_FULLFSYNC else command)
        if refusal:
            raise OSError(refusal, "not supported")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: made.append("plain"))
    disk.flush_to_disk(0)
    assert made == calls
