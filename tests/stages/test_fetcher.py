import gzip
import socket
import ssl
import threading
import time
from contextlib import closing
from itertools import starmap

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from stages.fetch import turns
from stages.fetch.addresses import AddressPolicy
from stages.fetch.fetcher import Fetcher
from stages.fetch.ledger import Ledger, Report
from stages.fetch.opt_outs import opt_out
from stages.fetch.settings import OPT_OUTS, FetchSettings
from tests.helpers import picture, wait_until
from tests.web import Site, endless, reply, usual


def fetcher_with(**settings):
    chosen = FetchSettings(**{"allow_hosts": ["127.0.0.1"]} | settings)
    return closing(Fetcher(chosen, Ledger(chosen.per_host)))


def verdict(index, outcome):
    return index, "ok" if isinstance(outcome, bytes) else outcome.reason


def outcomes(urls, **settings):
    with fetcher_with(**settings) as fetcher:
        return [reason for _, reason in sorted(starmap(verdict, fetcher.fetch(urls)))]


def in_turn(*routes):
    waiting = iter(routes)
    return lambda request: next(waiting)(request)


def raw(data):
    def route(request):
        request.wfile.write(data)
        request.close_connection = True

    return route


@pytest.fixture
def resolver(monkeypatch):
    """Names that resolve as a test says, and no others."""
    names, asked = {}, []

    def getaddrinfo(host, port, *rest):
        asked.append(host)
        if host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (names[host], port))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names, asked


def test_servers_that_lie_loop_or_never_end(site):
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"
    cases = {
        "drip": (endless(b"x", 0.05), "timeout"),
        "silent": (lambda request: site.closing.wait(), "timeout"),
        "flood": (endless(bytes(1 << 16), 0), "too_many_bytes"),
        "claims-huge": (raw(head % 10**12), "too_many_bytes"),
        "claims-more": (raw(head % 999 + b"short"), "incomplete_reply"),
        "bomb": (
            reply(200, gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}),
            "too_many_bytes",
        ),
        "garbage": (raw(b"\x00\x01 not http\r\n\r\n"), "bad_reply"),
        "hangs-up": (raw(b""), "connection_failed"),
        "loop": (reply(302, headers={"Location": "loop"}), "too_many_redirects"),
        "to-file": (reply(302, headers={"Location": "file:///x.png"}), "bad_url"),
        "to-nonsense": (reply(302, headers={"Location": "http://[]@/"}), "bad_url"),
        "odd-date": (reply(200, b"x", {"X-Robots-Tag": f"unavailable_after: {'1' * 40}m"}), "ok"),
        "moved": (reply(301, headers={"Location": "/1.png"}), "ok"),
    }
    site.routes = {path: route for path, (route, _) in cases.items()}
    found = outcomes(list(map(site.url, cases)), timeout=2, max_bytes=100_000, retries=0)
    assert dict(zip(cases, found, strict=True)) == {
        path: reason for path, (_, reason) in cases.items()
    }
    assert site.requests["loop"] == 6


def test_one_deadline_covers_all_redirects(site):
    def slow_hop(request):
        time.sleep(0.4)
        reply(302, headers={"Location": "hop"})(request)

    site.routes = {"hop": slow_hop}
    assert outcomes([site.url("hop")], timeout=1, max_redirects=30) == ["timeout"]


def test_only_passing_faults_are_tried_again(site):
    site.routes = {
        "flaky": in_turn(reply(503), reply(200, b"x")),
        "down": reply(500),
        "drip": endless(b"x", 0.05),
    }
    urls = list(map(site.url, ["flaky", "down", "gone", "drip"]))
    assert outcomes(urls, timeout=1, retries=1) == ["ok", "http_500", "http_404", "timeout"]
    assert site.requests == {"flaky": 2, "down": 2, "gone": 1, "drip": 1}


def test_retry_after_is_waited_for_unless_it_is_very_long(site):
    site.routes = {"busy": in_turn(reply(429, headers={"Retry-After": "1"}), reply(200, b"x"))}
    assert outcomes([site.url("busy")]) == ["ok"]
    assert site.log[-1][1] - site.log[-2][1] >= 1
    site.routes = {"*": reply(503, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})}
    site.log.clear()
    assert set(outcomes([site.url(f"{n}.png") for n in range(30)], per_host=1)) == {
        "host_unresponsive"
    }
    assert site.requests.total() == 1


def test_it_slows_down_for_a_server_that_takes_only_two_at_once(site):
    seats = threading.Semaphore(2)

    def strict(request):
        if not seats.acquire(blocking=False):
            return reply(429)(request)
        time.sleep(0.02)
        seats.release()
        return usual(request)

    site.routes = {"*": strict}
    assert outcomes([site.url(f"{n}.png") for n in range(40)]) == ["ok"] * 40
    assert site.requests.total() < 60


def test_a_stuck_host_holds_up_no_other_and_is_given_up_on(site):
    with Site() as stuck, fetcher_with(connections=6, per_host=5, timeout=1) as fetcher:
        stuck.routes = {"*": lambda request: stuck.closing.wait()}
        urls = [stuck.url(f"{n}.png") for n in range(300)] + [
            site.url(f"{n}.png") for n in range(20)
        ]
        found = [reason for _, reason in starmap(verdict, fetcher.fetch(urls))]
    assert found[:20] == ["ok"] * 20
    assert set(found[20:]) == {"timeout", "host_unresponsive"}
    assert stuck.requests.total() <= 15


def test_downloads_wait_for_a_slow_writer(site, monkeypatch):
    monkeypatch.setattr(turns, "BUFFERED_BYTES", 5000)
    site.routes = {"*": reply(200, bytes(1000))}
    with fetcher_with(connections=1) as fetcher:
        results = fetcher.fetch([site.url(f"{n}.png") for n in range(50)])
        next(results)
        wait_until(lambda: site.requests.total() == 5)
        time.sleep(0.3)
        assert site.requests.total() == 5
        assert len(list(results)) == 49


def test_robots_txt_is_read_once_and_governs_redirects_too(site):
    rules = b"User-agent: *\nDisallow: /private/\nDisallow: /*.gif$\n\n"
    rules += b"User-agent: MyLab\nDisallow: /3.png\n"
    site.routes = {
        "robots.txt": reply(200, rules),
        "hop": reply(302, headers={"Location": "/private/2.png"}),
    }
    urls = list(map(site.url, ["private/1.png", "hop", "a/../private/5.png", "3.png", "4.png"]))
    assert outcomes(urls) == ["robots_txt"] * 3 + ["ok"] * 2
    assert sorted(path for path, _ in site.log) == ["3.png", "4.png", "hop", "robots.txt"]
    assert outcomes(urls, user_agent_token="MyLab") == ["http_404"] * 3 + ["robots_txt", "ok"]
    assert "robots_txt" not in outcomes(urls, robots_txt=False)


@pytest.mark.parametrize(("status", "expected"), [(403, "ok"), (503, "http_503")])
def test_a_missing_robots_txt_allows_all_and_a_failing_one_nothing(site, status, expected):
    site.routes = {"robots.txt": reply(status)}
    assert outcomes([site.url("1.png")], retries=0) == [expected]


def test_an_opt_out_in_any_header_rejects_the_image(site):
    site.routes = {
        "a": reply(200, picture(), [("X-Robots-Tag", "nofollow"), ("x-robots-tag", "NoAI")])
    }
    assert outcomes([site.url("a")]) == ["opted_out"]
    assert outcomes([site.url("a")], opt_outs=[]) == ["ok"]


@pytest.mark.parametrize(
    ("value", "refuses"),
    [
        ("noai, max-image-preview:large", True),
        ("max-snippet: -1, NOIMAGEINDEX", True),
        ("noindex, unavailable_after: 25 Jun 2090 15:00:00 PST", True),
        ("unavailable_after: Sunday, 25-Jun-2090 15:00:00 GMT, noimageai", True),
        ("unavailable_after: 2001-01-01", True),
        ("none", True),
        ("noml", True),
        ("nofollow noindex", True),
        ("shardmill: noindex", True),
        ("img2dataset: noai", True),
        ("otherbot: nofollow, mylab: noai", True),
        ("otherbot: noindex, noai", False),
        ("max-image-preview: none", False),
        ("unavailable_after: 2090-01-01T10:00:00", False),
        ("all, nofollow, noarchive", False),
    ],
)
def test_the_forms_of_the_opt_out(value, refuses):
    assert bool(opt_out([value], OPT_OUTS, ["MyLab"])) == refuses


def test_addresses_are_checked_after_dns_and_on_every_redirect(site, resolver):
    names, asked = resolver
    names |= {"cdn.test": "127.0.0.1", "inner.test": "127.0.0.1"}
    hops = {"by-name": site.url("8.png", "inner.test"), "by-address": site.url("9.png")}
    site.routes = {path: reply(302, headers={"Location": to}) for path, to in hops.items()}
    urls = [site.url(path, "cdn.test") for path in ("1.png", "2.png", *hops)]
    urls += [
        site.url("7.png", host)
        for host in ("inner.test", "[::1]", "2130706433", "127.1", "nowhere.test")
    ]
    expected = ["ok"] * 2 + ["address_refused"] * 4 + ["bad_url"] * 2 + ["dns_failed"]
    assert outcomes(urls, allow_hosts=["cdn.test"]) == expected
    assert set(site.requests) == {"1.png", "2.png", *hops}
    assert asked.count("cdn.test") == 1


def test_odd_urls_are_sent_as_a_browser_sends_them(site):
    site.routes = {"*": reply(200, b"x")}
    urls = [
        site.url("a%2Fb.png?sig=x%3D%2B#part"),
        site.url("café au lait.png"),
        "http://",
        "http://[]@/",
        "",
    ]
    assert outcomes(urls) == ["ok"] * 2 + ["bad_url"] * 3
    assert set(site.requests) == {"a%2Fb.png?sig=x%3D%2B", "caf%C3%A9%20au%20lait.png"}


def test_tls_is_verified(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Site(context) as site:
        assert outcomes([site.url("1.png")]) == ["tls_failed"]
        assert outcomes([site.url("1.png")], verify_tls=False) == ["ok"]
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert outcomes([site.url("1.png")]) == ["ok"]


def test_connections_are_kept_alive(site):
    ports = set()
    site.routes = {"*": lambda request: ports.add(request.client_address) or usual(request)}
    outcomes([site.url(f"{n}.png") for n in range(20)], per_host=1)
    assert len(ports) == 1


@given(
    st.integers(1, 8), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 9)))
)
def test_the_ledger_never_allows_more_than_the_limit(limit, turns):
    ledger, allowed, under_way = Ledger(limit), [0] * 4, [0] * 4
    for worker, waiting, finished in turns:
        reported = max(0, under_way[worker] - finished)
        needs = {"host": (waiting + reported, reported)} if waiting + reported else {}
        answer = ledger(Report(str(worker), needs, {})).get("host", 0)
        # While the report travels, the worker may use all of its old allowance.
        under_way[worker] = max(reported, min(waiting + reported, max(allowed[worker], answer)))
        allowed[worker] = answer
        assert sum(under_way) <= limit


def test_the_ledger_hands_a_share_to_a_latecomer():
    ledger = Ledger(8)
    assert ledger(Report("first", {"host": (99, 0)}, {})) == {"host": 8}
    for _ in range(4):
        shares = [
            ledger(Report(worker, {"host": (99, 0)}, {}))["host"] for worker in ("late", "first")
        ]
    assert shares == [4, 4]


@pytest.mark.parametrize(
    "address",
    ["127.9.9.9", "10.0.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1",
     "::1", "fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"],
)  # fmt: skip
def test_addresses_that_are_not_public_need_leave(address):
    assert not AddressPolicy(["other.test", "172.16.0.0/12"]).permits("cdn.test", address)
    assert AddressPolicy(["CDN.test"]).permits("cdn.test", address)


def test_public_addresses_and_listed_ranges_are_permitted():
    assert AddressPolicy([]).permits("cdn.test", "93.184.0.1")
    assert AddressPolicy(["172.16.0.0/12"]).permits("cdn.test", "172.17.0.1")


def test_one_slow_robots_txt_costs_only_the_urls_that_waited_for_it(site):
    site.routes = {"robots.txt": in_turn(lambda request: site.closing.wait(), reply(404))}
    found = outcomes([site.url(f"{n}.png") for n in range(20)], timeout=1, per_host=2)
    assert sorted(found) == ["ok"] * 18 + ["timeout"] * 2
