"""Pure functions and a fake resolver. Nothing here opens a connection."""

import itertools
import random

import pytest

from fumehood.sandbox.contract.allowlist import Rule, covered
from fumehood.sandbox.egress.gate import Egress, Gate
from fumehood.sandbox.egress.transport import redacted
from fumehood.tools import Failure, InvalidInput

PUBLIC = "93.184.215.14"


def gate(allow, answers, asked=None):
    def resolver(host, _):
        (asked if asked is not None else []).append(host)
        return answers

    return Gate([Rule.parse(rule) for rule in allow.split()], Egress(resolver=resolver))


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "0.0.0.0",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.169.254",
        "100.100.100.200",
        "168.63.129.16",
        "192.0.0.192",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "fe80::1",
        "fe80::1%eth0",
        "fd00:ec2::254",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::ffff:a9fe:a9fe",
        "::7f00:1",
        "64:ff9b::a00:1",
        "2002:7f00:1::",
        "2001::1",
    ],
)
def test_a_private_address_is_refused_by_name_and_by_wildcard(address):
    with pytest.raises(Failure, match="private or reserved"):
        gate("example.com", [address]).admit("example.com", 443)
    with pytest.raises(Failure, match="blocked"):
        gate("*", [address]).admit(address, 443)
    assert gate("example.com", [address, PUBLIC]).admit("example.com", 443) == [PUBLIC]


def test_an_address_that_is_written_out_is_allowed_on_its_port_alone():
    written = gate("127.0.0.2:8080 [::1]:81 example.com:8080", ["127.0.0.2"])
    assert (
        written.admit("example.com", 8080)
        == written.admit("::ffff:127.0.0.2", 8080)
        == ["127.0.0.2"]
    )
    assert written.admit("[::1]", 81) == ["::1"]
    with pytest.raises(Failure):
        written.admit("127.0.0.2", 80)


@pytest.mark.parametrize(
    ("host", "port"),
    [
        ("example.com", 443),
        ("badexample.com", 443),
        ("a.example.com.example.org", 443),
        ("a.example.com", 22),
        ("a.example.com@example.org", 80),
        ("a b.example.com", 80),
        ("example.org\0.example.com", 80),
        ("", 80),
    ],
)
def test_a_host_that_is_not_allowed_is_not_even_looked_up(host, port):
    asked = []
    wild = gate("*.Example.COM", [PUBLIC], asked)
    with pytest.raises(Failure, match="blocked"):
        wild.admit(host, port)
    assert wild.admit("A.b.EXAMPLE.com.", 80) == [PUBLIC]
    assert asked == ["a.b.example.com"]


def test_the_record_of_attempts_is_bounded():
    closed = gate("", [])
    for number in range(1000):
        with pytest.raises(Failure):
            closed.admit(f"{number}.example.com", 80)
    attempts = closed.take_attempts()
    assert (len(attempts), sum(attempt["count"] for attempt in attempts)) == (201, 1000)


def test_rules_round_trip_and_a_covered_rule_allows_nothing_more():
    rng, rules = random.Random(1), []
    pieces = [
        "*",
        "*.",
        "a.",
        "example.com",
        "10.0.0.1",
        PUBLIC,
        "::1",
        "[",
        "]",
        ":80",
        ":443",
        ":0",
        "/",
        "É",
        " ",
    ]
    for _ in range(3000):
        try:
            rules.append(Rule.parse("".join(rng.choices(pieces, k=rng.randint(1, 3)))))
        except InvalidInput:
            continue
        assert Rule.parse(str(rules[-1])) == rules[-1]
    rules = sorted(set(rules), key=str)
    targets = [
        (host, port)
        for host in ("example.com", "a.example.com", "a.a.example.com", "10.0.0.1", PUBLIC)
        for port in (80, 443, 22)
    ]
    pairs = [(narrow, wide) for narrow in rules for wide in rules if covered(narrow, [wide])]
    assert len(pairs) > len(rules) > 50
    for narrow, wide in pairs:
        assert all(wide.matches(*target) for target in targets if narrow.matches(*target)), (
            narrow,
            wide,
        )


def test_a_secret_is_hidden_wherever_the_chunks_are_cut():
    rng = random.Random(1)
    for _ in range(2000):
        data = b"".join(rng.choices([b"abac", b"ab", b"a", b"c", b"x"], k=8))
        cuts = [0, *sorted(rng.choices(range(len(data)), k=4)), len(data)]
        chunks = [data[start:end] for start, end in itertools.pairwise(cuts)]
        assert b"".join(redacted(chunks, [b"abac"])) == data.replace(b"abac", b"****")


def test_behind_a_proxy_a_name_need_not_resolve_but_none_may_be_private():
    def unknown(*_):
        raise OSError

    blind = Gate([Rule.parse("*"), Rule.parse("wiki.corp")], Egress(resolver=unknown))
    assert (
        blind.admit("example.com", 443, is_proxied=True)
        == blind.admit("wiki.corp", 80, is_proxied=True)
        == []
    )
    for name in ("metadata", "metadata.example.internal", "db.corp", "a.localhost"):
        with pytest.raises(Failure, match="internal name"):
            blind.admit(name, 80, is_proxied=True)
    with pytest.raises(Failure, match="private or reserved"):
        gate("*", [PUBLIC, "10.0.0.1"]).admit("example.com", 443, is_proxied=True)
