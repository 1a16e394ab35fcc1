"""SeaweedFS, as an S3 service."""

import socket

import httpx

from tests.support.fleet import until


class Seaweed:
    """It can be started again and again on the same data. Only its S3 port is at `address`."""

    def __init__(self, folder, spawn, address="127.0.0.1"):
        self._folder, self._spawn, self._address = folder, spawn, address
        names = ("master.port", "volume.port", "filer.port", "s3.port")
        names += (*(f"{name}.grpc" for name in names),)
        probes = [socket.create_server(("127.0.0.1", 0)) for _ in names]
        self._ports = {n: probe.getsockname()[1] for n, probe in zip(names, probes, strict=True)}
        for probe in probes:
            probe.close()
        self._endpoint = f"http://{address}:{self._ports['s3.port']}"
        self.env = {
            "FUMEHOOD_STORE": "s3://checkpoints/prefix",
            "AWS_ENDPOINT_URL_S3": self._endpoint,
            "AWS_ACCESS_KEY_ID": "test",  # the server takes its one account from these too
            "AWS_SECRET_ACCESS_KEY": "test-secret",
        }

    def _is_writable(self):
        try:
            probe = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/checkpoints/probe"
            made = httpx.put(probe, content=b"x" * 5000, trust_env=False).is_success
            listing = httpx.get(f"{self._endpoint}/checkpoints", trust_env=False)
            return made and listing.status_code == 403
        except httpx.TransportError:
            return False

    def start(self):
        flags = [f"-{name}={port}" for name, port in self._ports.items()]
        local = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-s3.ip.bind={self._address}",
            f"-dir={self._folder}",
            "-master.volumeSizeLimitMB=500",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ]
        process = self._spawn(["weed", "server", "-s3", *local, *flags], cwd=self._folder)
        until(self._is_writable, 90)
        return process
