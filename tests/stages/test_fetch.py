import hashlib
import io
import os
import threading
import time

import numpy as np
from PIL import Image

import pipeline
from tests.helpers import picture, reasons, statuses
from tests.web import endless, reply, usual


def define(project, site, paths, **settings):
    project.write(
        "urls.csv", "url,caption\n" + "".join(f"{site.url(path)},text\n" for path in paths)
    )
    project.define(
        data={"stage": "ingest", "source": "urls.csv", "allow_hosts": ["127.0.0.0/8"], "retries": 0}
        | settings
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


def test_reprocess_asks_only_for_what_failed_in_a_passing_way(project, site):
    site.routes = dict.fromkeys(numbered(2), reply(503))
    define(project, site, [*numbered(8), "gone"])
    assert project.run().steps["data"].metrics["retryable"] == 2
    site.routes, site.log = {}, []
    again = pipeline.reprocess(project.file, "data", failed=True, quiet=True)
    assert (again.steps["data"].metrics["samples"], site.requests) == (8, {"0.png": 1, "1.png": 1})
    assert project.run().steps["data"].digest == again.steps["data"].digest
    assert statuses(pipeline.reprocess(project.file, "data", failed=True)) == {"data": "cached"}


def test_the_limit_for_a_host_holds_across_workers(project, site):
    lock, under_way, seen = threading.Lock(), set(), []

    def counting(request):
        with lock:
            under_way.add(request)
            seen.append(len(under_way))
        time.sleep(0.02)
        with lock:
            under_way.remove(request)
        usual(request)

    site.routes = {"*": counting}
    define(project, site, numbered(200), per_host=3, shard_size=20)
    assert project.run().steps["data"].metrics["samples"] == 200
    assert max(seen) == 3
    assert sum(path == "robots.txt" for path, _ in site.log) <= os.cpu_count()


def test_new_fetch_rules_retry_what_the_old_ones_refused(project, site):
    site.routes = {"big": reply(200, picture(size=(99, 99)))}
    define(project, site, [*numbered(3), "big"], max_bytes=9000)
    project.run()
    site.log.clear()
    assert statuses(project.run(overrides={"data.per_host": 99})) == {"data": "cached"}
    assert project.run(overrides={"data.max_bytes": None}).steps["data"].metrics["samples"] == 4
    assert site.requests == {"big": 1}


def test_size_limits_change_without_a_request(project, site):
    sizes = {"small": (20, 30), "narrow": (30, 99), "large": (90, 90)}
    site.routes = {name: reply(200, picture(size=size)) for name, size in sizes.items()}
    define(project, site, [*sizes, *numbered(4)])
    project.run()
    site.log.clear()
    define(
        project,
        site,
        [*sizes, *numbered(4)],
        min_image_size=30,
        max_aspect_ratio=3,
        max_image_area=8000,
    )
    project.run()
    assert failures(project) == {"small": "too_small", "narrow": "too_narrow", "large": "too_large"}
    assert not site.log


def test_versions_hashes_and_boxes(project, site):
    def build(version):
        md5 = [hashlib.md5(picture(number)).hexdigest() for number in range(3)]
        rows = [
            (0, version, md5[0].upper(), ""),
            (1, 1, md5[0], ""),
            (2, 1, md5[2], "[[0, 0, 0.4, 1]]"),
        ]
        lines = [
            f"{site.url(f'{n}.png')};text;{v};{digest};{boxes}" for n, v, digest, boxes in rows
        ]
        project.write("urls.csv", "\n".join(["url;caption;v;md5;faces", *lines]))
        columns = {"version_column": "v", "hash_column": "md5", "blur_column": "faces"}
        return project.build(
            "ingest", "urls.csv", allow_hosts="127.0.0.1", encode_format="png", **columns
        )

    blurred = build(version=1)[site.url("2.png")]
    assert failures(project) == {"1.png": "hash_mismatch"}
    stored = np.asarray(Image.open(io.BytesIO(next(project.dataset().images([blurred])))))
    assert stored[:, :16].std() < 4
    assert np.array_equal(stored[:, 22:], np.asarray(Image.open(io.BytesIO(picture(2))))[:, 22:])
    site.log.clear()
    build(version=2)
    assert site.requests == {"0.png": 1}
