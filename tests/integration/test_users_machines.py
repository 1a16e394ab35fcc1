"""Engines and settings that differ from a developer's: little memory, broken logins, platforms."""

import json
import os
import secrets

import pytest

from fumehood.orchestrator import Failure
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container import images, registry
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract.policy import Policy
from tests.support.helpers import sh


def test_only_a_memory_limit_that_the_user_never_set_is_fitted_to_the_engine():
    small = Engine()
    small.info["MemTotal"] = 1900 * MIB
    assert small.fit(Policy(), is_memory_default=True).memory == 1425 * MIB
    with pytest.raises(Failure, match="memory"):
        small.fit(Policy(memory="2g"), is_memory_default=False)


@pytest.mark.parametrize(
    "config",
    [{"credsStore": "made-up-missing"}, {"credHelpers": {"example.com": "made-up-expired"}}],
)
def test_an_image_builds_though_a_credential_helper_is_broken(
    engine, tmp_path, monkeypatch, config
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (helper := tmp_path / "docker-credential-made-up-expired").write_text("#!/bin/sh\nexit 1")
    helper.chmod(0o755)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "Dockerfile").write_text(f"FROM {os.environ['FUMEHOOD_IMAGE']}\nLABEL built=yes")
    tag = f"fumehood-test:{secrets.token_hex(4)}"
    list(registry.build(engine.api.api_version, str(tmp_path), tag))
    assert engine.images.get(tag).labels["built"] == "yes"
    engine.images.remove(tag)


def test_the_default_platform_goes_with_a_pull_and_into_the_default_images_name(monkeypatch):
    class RecordingApi:
        def pull(self, name, platform, **_):
            yield platform

    native = images.default_tag()
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/riscv64")
    assert list(registry.pull(RecordingApi(), "127.0.0.1:9/x")) == ["linux/riscv64"]
    assert images.default_tag() != native


def test_a_default_image_that_the_engine_lacks_is_never_pulled(monkeypatch):
    pulled = []
    monkeypatch.setattr(registry, "pull", lambda _, name: pulled.append(name) or ())
    docker = Engine()
    image, *_ = images.prepare(
        docker, Policy(image="fumehood-sandbox:000000000000"), lambda _: None
    )
    assert (image["Id"], pulled) == (docker.api.inspect_image(images.default_tag())["Id"], [])


def test_an_update_of_python_does_not_stop_pip_from_installing(client):
    package = "p/usr/lib/python3.99/EXTERNALLY-MANAGED"
    control = (
        "Package: later-python\\nVersion: 1\\nArchitecture: all\\nMaintainer: x\\nDescription: x\\n"
    )
    with client.sandbox(root=True) as box:
        sh(box, f"install -D /dev/null {package}; touch $(dirname {package})/os.py; mkdir p/DEBIAN")
        sh(box, f"printf '{control}' >p/DEBIAN/control; dpkg-deb -b p p.deb && dpkg -i p.deb")
        assert sh(box, "ls /usr/lib/python3.99") == "os.py\n"
