import pytest

from stages.fetch.addresses import AddressPolicy
from tests.helpers import picture, reasons, statuses
from tests.web import endless, reply


def define(project, site, paths, **settings):
    project.write(
        "urls.csv", "url,caption\n" + "".join(f"{site.url(path)},text\n" for path in paths)
    )
    project.define(
        data={"stage": "ingest", "source": "urls.csv", "allow_hosts": ["127.0.0.0/8"]} | settings
    )


def failures(project):
    return {source.split("/", 3)[3]: reason for source, reason in reasons(project.rows()).items()}


def numbered(count, start=0):
    return [f"{number}.png" for number in range(start, start + count)]


def test_a_bad_server_costs_one_row(project, site):
    site.routes = {
        "drip": endless(b"x", 0.1),
        "flood": endless(bytes(1 << 16), 0),
        "page": reply(200, b"<html>", {"Content-Type": "image/png"}),
        "untyped": reply(200, picture(), {"Content-Type": "text/html"}),
    }
    define(project, site, [*site.routes, "gone", *numbered(6)], timeout=2, max_bytes=1_000_000)
    project.run()
    expected = {
        "drip": "timeout",
        "flood": "too_many_bytes",
        "page": "not_an_image",
        "gone": "http_404",
    }
    assert failures(project) == expected


def test_an_outage_is_not_cached(project, site):
    site.routes = dict.fromkeys(numbered(6), reply(503))
    define(project, site, [*numbered(8), "gone"])
    assert "6 http_503" in project.run(expect_ok=False).steps["data"].error
    site.routes, site.log = {}, []
    assert project.run().steps["data"].metrics["samples"] == 8
    assert site.requests == dict.fromkeys(numbered(6), 1)


def test_editing_the_list_fetches_only_the_new_rows(project, site):
    site.routes = {"down": reply(503)}
    define(project, site, [*numbered(6), "down"])
    project.run()
    site.log.clear()
    assert statuses(project.run()) == {"data": "cached"}
    define(project, site, [*numbered(6, start=1), "1.png", "down"])
    assert project.run().steps["data"].metrics["samples"] == 6
    assert site.requests == {"6.png": 1}


def test_loopback_is_refused_until_it_is_allowed(project, site):
    define(project, site, numbered(2), allow_hosts=[])
    assert "2 address_refused" in project.run(expect_ok=False).steps["data"].error
    assert not site.log
    project.run(overrides={"data.allow_hosts": "127.0.0.1"})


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
