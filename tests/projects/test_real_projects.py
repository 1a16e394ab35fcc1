"""Real source distributions: set up from loopback indexes, fixed, tested offline and applied.

`make projects` runs these. They download several hundred megabytes, so `make test` does not.
"""

import json
import os
import sys

import pytest

from tests.support.fake_api import DONE, bash, results, use
from tests.support.helpers import host, sh
from tests.support.indexes import download_debs, use_apt_index
from tests.support.websites import Site, page

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def fix(cli, model):
    def run(project, file, right, wrong, tests, *flags):
        """Plants a bug, twice. The second run reuses the set-up."""
        original = (project / file).read_text()
        assert original.count(right) == 1
        for is_cached in (False, True):
            (project / file).write_text(original.replace(right, wrong))
            edit = use("edit", file_path=file, old_string=wrong, new_string=right)
            api = model([[bash(tests)], [edit], DONE])
            told = cli(
                "run", "Fix it.", "--in", project, "--check", tests, *flags, timeout=900
            ).stderr
            assert ("no network" in told, "is cached" in told) == (True, is_cached)
            assert "Exit status" in results(api.requests[1])[0]["content"]
            assert cli("apply", "last").stdout.startswith(f"changed  {file}\napplied")
            assert (project / file).read_text() == original

    return run


def image_of(engine, tag, folder, steps):
    (folder / "Dockerfile").write_text(steps)
    engine.images.build(path=str(folder), tag=tag, network_mode="host", rm=True)
    return tag


def test_python_with_a_c_extension(engine, fix, tmp_path):
    pip = f"{sys.executable} -m pip download -q"
    host(
        f"{pip} --no-deps --no-binary markupsafe markupsafe==3.0.2; tar xf *.tar.gz; {pip} -d wheels setuptools",
        tmp_path,
    )
    download_debs(engine, tmp_path / "debs", "gcc libc6-dev python3-dev")
    with Site(folder=tmp_path) as site:
        setup = f"{use_apt_index(f'{site.url}/debs')}; apt-get update && apt-get install -y gcc libc6-dev python3-dev && pip install -U setuptools && pip install -e ."
        fix(
            tmp_path / "markupsafe-3.0.2",
            "src/markupsafe/__init__.py",
            'value = " ".join(value.split())',
            'value = "_".join(value.split())',
            "python3 -c 'import markupsafe._speedups' && python3 -m pytest -q",
            *("--setup", setup, "--setup-allow", site.address, "--env", "PIP_NO_INDEX=1"),
            *("--env", f"PIP_FIND_LINKS={site.url}/wheels/"),
        )


@pytest.fixture(scope="module")
def node(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    host("micromamba create -q -y --always-copy -p $PWD/node -c conda-forge 'nodejs>=24'", folder)
    steps = "FROM debian:bookworm-slim\nCOPY node /opt/node\nENV PATH=/opt/node/bin:$PATH\nRUN ! command -v python3"
    return image_of(engine, "fumehood-test:node", folder, steps)


def test_node_in_an_image_with_no_python(node, fix, tmp_path):
    host(
        "npm pack -s minimist@1.2.8; tar xf *.tgz; cd package; rm -f .npmrc; npm pkg delete devDependencies scripts; npm install -s -D --package-lock-only tape@4",
        tmp_path,
    )
    lock = json.loads((path := tmp_path / "package/package-lock.json").read_text())
    wanted = {
        f"{name.rpartition('node_modules/')[2]}@{p['version']}": p
        for name, p in lock["packages"].items()
        if name
    }
    host(f"npm pack -s {' '.join(wanted)}", tmp_path)
    with Site(folder=tmp_path) as site:
        for name, package in lock["packages"].items():
            if name:
                file = name.rpartition("node_modules/")[2].lstrip("@").replace("/", "-")
                package["resolved"] = f"{site.url}/{file}-{package['version']}.tgz"
        path.write_text(json.dumps(lock))
        fix(
            tmp_path / "package",
            "index.js",
            "if (typeof x === 'number') { return true; }\n\tif ((/^0x",
            "if (typeof x === 'number') { return true; }\n\tif ((/^0y",
            "npx tape 'test/*.js'",
            *(
                "--image",
                node,
                "--setup",
                "npm ci --no-audit --no-update-notifier",
                "--setup-allow",
                site.address,
            ),
        )


def test_go(engine, fix, tmp_path):
    download_debs(engine, tmp_path / "debs", "golang-go golang-github-google-uuid-dev")
    host(
        "dpkg-deb -x debs/golang-github-google-uuid-dev*.deb x; mv x/usr/share/gocode/src/github.com/google/uuid .",
        tmp_path,
    )
    with Site(folder=tmp_path) as site:
        setup = f"{use_apt_index(f'{site.url}/debs')}; apt-get update && apt-get install -y golang-go && go mod download"
        fix(
            tmp_path / "uuid",
            "version4.go",
            "return NewRandomFromReader(rander)",
            "return Nil, nil",
            "go test -run 'UUID|Random|New' .",
            *("--setup", setup, "--setup-allow", site.address, "--env", "CGO_ENABLED=0"),
        )


def test_a_database_for_tests(client, engine, tmp_path):
    download_debs(engine, tmp_path / "debs", "redis-server")
    with Site(folder=tmp_path) as site:
        setup = f"{use_apt_index(f'{site.url}/debs')}; apt-get update && apt-get install -y redis-server"
        with client.sandbox(setup=setup, setup_allow=site.address) as box:
            assert (
                sh(
                    box,
                    "redis-server --dir /tmp >/dev/null & until redis-cli ping 2>/dev/null; do sleep .1; done",
                )
                == "PONG\n"
            )


def test_node_and_java_use_the_proxy(client, engine, node, tmp_path):
    steps = f"FROM {os.environ['FUMEHOOD_IMAGE']}\nUSER 0\nRUN apt-get update && mkdir -p /usr/share/man/man1 && apt-get install -y --no-install-recommends default-jdk-headless"
    java = image_of(engine, "fumehood-test:java", tmp_path, steps)
    with Site({"/": page("reached")}) as site:
        source = 'class A { public static void main(String[] a) throws Exception { new java.net.URL("http://example.com/").openStream(); } }'
        with client.sandbox(image=node, allow=site.address) as box:
            fetch = f'fetch("{site.url}").then(r => r.text()).then(console.log)'
            assert sh(box, f"node --no-warnings -e '{fetch}'").strip().endswith("reached")
    with client.sandbox(image=java) as box:  # Java takes no proxy for loopback, so ask for more
        assert "policy blocked example.com" in sh(
            box, f"echo '{source}' >A.java; java A.java", "exit_status"
        )


def test_an_image_whose_only_libc_is_musl(client, engine, tmp_path):
    steps = f"""FROM {os.environ["FUMEHOOD_IMAGE"]}
USER 0
RUN apt-get update && apt-get install -y --no-install-recommends musl-tools busybox-static && mkdir -p /r/bin /r/lib \\
 && echo 'int puts(const char *); int main() {{ puts("musl"); }}' | musl-gcc -xc - -o /r/bin/hello \\
 && cp -L /lib/ld-musl-* /r/lib && cp /bin/busybox /r/bin && /r/bin/busybox --install /r/bin
FROM scratch
COPY --from=0 /r /"""
    with client.sandbox(image=image_of(engine, "fumehood-test:musl", tmp_path, steps)) as box:
        assert sh(box, "hello | tee f; ls /lib").startswith("musl\nld-musl")
        box.park()
        assert box.call("grep", {"pattern": "mu+sl"}).content == "f:1:musl"
