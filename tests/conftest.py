import concurrent.futures
import contextlib
import io
import os
import signal

import docker
import pytest
import trustme

from fumehood.orchestrator import Client
from tests.support.fake_api import FakeApi
from tests.support.fleet import Fleet, OwnStack, clear_environment, fumehood, preloaded_commands
from tests.support.served import Served
from tests.support.websites import Site

clear_environment()
signal.signal(signal.SIGINT, signal.default_int_handler)  # or a CI's children would ignore Ctrl-C


# These files take longest, so they start first, and no process is left alone with one at the end.
SLOWEST = (
    "real_agents",
    "crashes",
    "harnesses",
    "batch",
    "console",
    "fleet",
    "cli",
    "agents",
    "saving",
    "install",
    "compose",
    "s3",
    "root",
)


def pytest_collection_modifyitems(items):
    order = {f"test_{name}.py": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


@pytest.fixture(scope="session")
def engine():
    """Without an engine every test that needs one fails; none is skipped."""
    client = docker.from_env()
    client.ping()
    with preloaded_commands():
        yield client


@pytest.fixture(scope="session")
def service_base(engine):
    """Stands in for the official Python and Redis images, so that nothing need be pulled."""
    dockerfile = (
        f"FROM {os.environ['FUMEHOOD_IMAGE']}\nUSER 0\nWORKDIR /data\n"
        "RUN apt-get update && apt-get install -y --no-install-recommends redis-server "
        "&& chown redis /data"
    )
    engine.images.build(
        fileobj=io.BytesIO(dockerfile.encode()),
        tag="fumehood-test:base",
        network_mode="host",
        rm=True,
    )
    return "fumehood-test:base"


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    ca = trustme.CA()
    ca.path = tmp_path_factory.mktemp("ca") / "ca.pem"
    ca.cert_pem.write_to_path(ca.path)
    return ca


@pytest.fixture(scope="module", autouse=True)
def home_of_this_file(tmp_path_factory):
    """Which files share a process differs from run to run, so no file may see what another left."""
    os.environ["FUMEHOOD_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def local(engine, home_of_this_file):
    """The local default, as a user gets it. The tests of one file share it."""
    yield
    fumehood("down", env=os.environ)


@pytest.fixture(scope="module")
def client(local):
    with Client() as client:
        yield client


@pytest.fixture
def box(client):
    with client.sandbox() as box:
        yield box


@pytest.fixture(scope="module")
def shared_box(client):
    with client.sandbox() as box:
        yield box


@pytest.fixture
def cli(local, tmp_path):
    def run(*arguments, env=None, cwd=tmp_path, **options):
        return fumehood(*arguments, env=os.environ | (env or {}), cwd=cwd, **options)

    return run


@pytest.fixture
def fleet(engine, tmp_path):
    with Fleet(tmp_path / "fleet") as fleet:
        yield fleet


@pytest.fixture(scope="module")
def lasting_fleet(engine, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.worker()
        yield fleet


@pytest.fixture
def shared_fleet(lasting_fleet):
    """An empty fleet with one worker, for the tests that break nothing and count no stored bytes."""
    yield lasting_fleet
    client = lasting_fleet.client
    client.remove(run["id"] for run in client.runs() if "." not in run["id"])
    client.remove(box["name"] for box in client.sandboxes())


@pytest.fixture
def own(cli, tmp_path):
    """The command line on a local stack of its own, under a path too long for a socket."""
    with OwnStack(cli, tmp_path / (" long" * 20)) as stack:
        yield stack


@pytest.fixture
def model(monkeypatch):
    """Starts a fake API for a script, and points the SDK at it."""
    started = []
    with contextlib.ExitStack() as stack:

        def start(script, **options):
            started.append(stack.enter_context(FakeApi(script, **options)))
            for name, value in started[-1].env.items():
                monkeypatch.setenv(name, value)
            return started[-1]

        yield start
    assert [problem for api in started for problem in api.violations] == []


@pytest.fixture
def background():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool.submit


@pytest.fixture(scope="module")
def served(engine, tmp_path_factory):
    """A fleet behind a server. Its worker allows two `sites`, and no process may log a crash."""
    routes = {"/": (200, {}, b"reached")}
    with contextlib.ExitStack() as stack:
        sites = [stack.enter_context(Site(routes)) for _ in range(2)]
        hosts = ",".join(site.address for site in sites)
        served = stack.enter_context(Served(tmp_path_factory.mktemp("served"), "--allow", hosts))
        served.sites = sites
        yield served
        assert served.failures_logged() == []
