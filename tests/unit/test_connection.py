"""The connection to Redis: the forms of its URL, and which of Redis's words mean what."""

import contextlib
import random

import pytest
import redis

from fumehood.sandbox.queue.connection import Database, Outage, Subscription
from fumehood.tools.result import Failure, InvalidInput
from tests.support.fleet import Fleet


@pytest.fixture
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    options = ["--unixsocket", f"{folder}/a b", "--appendfsync", "no"]
    with Fleet(folder, options, tls=False) as fleet:
        fleet.redis.execute_command("ACL", "SETUSER", "a@b", "on", ">p/w d", "~*", "+@all")
        yield fleet


def test_each_form_of_url_reaches_its_user_and_its_database(server):
    here, socket, named = f"127.0.0.1:{server.port}", f"{server.folder}/a%20b", "a%40b:p%2Fw%20d"
    for url, user, number in [
        (f"redis://:{server.password}@{here}", "default", 0),
        (f"REDIS://:{server.password}@localhost:{server.port}/3", "default", 3),
        (f"redis://{named}@{here}/1?db=2", "a@b", 2),
        (f"redis://{here}/4?password={server.password}&socket_keepalive=no", "default", 4),
        (f"unix://{named}@{socket}?db=5", "a@b", 5),
        (f"unix://{socket}?username=a@b&password=p/w+d", "a@b", 0),
    ]:
        facts = Database(url)("CLIENT", "INFO").decode().split()
        assert {f"user={user}", f"db={number}"} <= set(facts), url


def test_a_urls_options_count(server):
    db = Database(f"{server.url}?client_name=ours&socket_timeout=0.2")
    assert db("CLIENT", "GETNAME") == b"ours"
    with pytest.raises(redis.TimeoutError):
        db.send_once(("BLPOP", "nothing", 2))


@pytest.mark.parametrize(
    "url",
    ["", "example.com", "http://x", "redis:x", "redis://:a/b@x", "redis://x/a", "redis://x?no=1"],
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InvalidInput, match="must look like"):
        Database(url)


def test_a_refusal_names_its_cause(server):
    for password in (":wrong@", ""):
        with pytest.raises(Failure, match="refused the password"):
            Database(f"redis://{password}127.0.0.1:{server.port}")("PING")
    with pytest.raises(Failure, match="DB index is out of range"):
        Database(f"{server.url}/99")("PING")
    db = Database(server.url, retry_timeout=0.2)
    db("SET", "k", 1)
    with pytest.raises(Failure, match="refused a command: WRONGTYPE"):
        db.pipeline([("HGET", "k", "f"), ("GET", "k")])
    assert db("ECHO", "in step") == b"in step"
    server.redis.config_set("maxmemory", 1)
    with pytest.raises(Outage, match="OOM"):
        db("SET", "k", 2)


def test_replies_of_any_size_come_whole_and_in_order(server):
    rng, db = random.Random(1), Database(server.url)
    for _ in range(30):
        sent = [rng.randbytes(rng.choice((0, 1, 65_530, 300_000))) for _ in range(5)]
        assert db.pipeline(("ECHO", data) for data in sent) == sent
    db.pipeline(("SET", f"x:{n}", n) for n in range(25_000))
    assert set(db.scan("x:")) == set(map(str, range(25_000)))


def test_a_command_is_in_doubt_only_if_it_was_sent(server):
    db = Database(server.url, retry_timeout=0.2)
    db("PING")
    server.drop_connections()
    assert db.send_once(("PING",), track_doubt=True) == [b"PONG"]
    with pytest.raises(Outage) as sent:
        db.retry(lambda: db.send_once(("SHUTDOWN", "NOSAVE"), track_doubt=True))
    server.redis_process.wait()
    with pytest.raises(Outage) as unsent:
        db.retry(lambda: db.send_once(("PING",), track_doubt=True))
    assert (sent.value.code, unsent.value.code) == ("outcome_unknown", "unavailable")


def test_a_subscriber_hears_each_message_and_comes_back_after_a_hang_up(server):
    db = Database(server.url)
    with contextlib.closing(Subscription(db, "c")) as channel:
        assert channel.next(0.01) is None
        db.pipeline([("PUBLISH", "c", "one"), ("PUBLISH", "c", "two")])
        assert [channel.next(5), channel.next(5), channel.next(0)] == [b"one", b"two", None]
        server.drop_connections()
        assert [channel.next(5), channel.next(0)] == [None, None]
        assert db("PUBLISH", "c", "three") == 1
        assert channel.next(5) == b"three"
