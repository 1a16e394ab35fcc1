"""A second Docker engine, for tests that restart or misconfigure one. It needs root."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import docker

from tests.support.fleet import until


class OwnEngine:
    """It has the sandbox image and no network."""

    def __init__(self, logs, settings=None, disk=None, prefix=()):
        """`prefix` goes before dockerd's command, to run it in another network namespace."""
        self._prefix = prefix
        self._folder = Path(tempfile.mkdtemp(prefix="fumehood-", dir="/var/tmp"))  # a short path
        self._log, self.env = Path(logs, "dockerd.log"), {"DOCKER_HOST": f"unix://{self._folder}/s"}
        self.client = docker.DockerClient(self.env["DOCKER_HOST"], version="1.41")
        self.api, self.data = self.client.api, self._folder / "data-root"
        if disk:
            make = f"truncate -s {disk} disk; mkfs.ext4 -qm 0 disk; mkdir data-root; mount -o loop disk data-root"
            subprocess.run(["bash", "-ec", make], cwd=self._folder, check=True)
        own = {name: f"{self._folder}/{name}" for name in ("data-root", "exec-root", "pidfile")}
        quiet = dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False) | {"bridge": "none"}
        (self._folder / "daemon.json").write_text(json.dumps(own | quiet | (settings or {})))

    def __enter__(self):
        self.start()
        image = os.environ["FUMEHOOD_IMAGE"]
        self.api.load_image(docker.from_env().api.get_image(image))
        until(lambda: self.api.images(image))
        return self

    def __exit__(self, *_):
        self.stop()
        for mount in (self._folder / "exec-root/netns/default", self.data):
            subprocess.run(["umount", "--lazy", mount], capture_output=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        command = [
            *self._prefix,
            "dockerd",
            "--config-file",
            self._folder / "daemon.json",
            "-H",
            self.env["DOCKER_HOST"],
        ]
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        until(self._answers, 60)

    def stop(self):
        self._process.terminate()
        self._process.wait(90)

    def _answers(self):
        with contextlib.suppress(OSError, docker.errors.DockerException):
            return self.api.ping()
        return False
