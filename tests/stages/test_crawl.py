import gzip
import json

import pyarrow.parquet as pq
import pytest

from stages.crawl.links import Harvest
from stages.crawl.pages import read_page
from stages.crawl.stage import Crawl
from stages.errors import SettingsError
from tests.helpers import captions, picture
from tests.web import reply

PAGE = "https://site.test/news/story.html"
HERE = "https://site.test/news/"


def found(html, charset=None, headers=()):
    harvest = Harvest(Crawl(source="x"))
    read_page(harvest, html if isinstance(html, bytes) else html.encode(), PAGE, charset, headers)
    return list(harvest.pages)


@pytest.mark.parametrize(
    ("html", "url"),
    [
        ('<img alt=x src="a.jpg#top">', HERE + "a.jpg"),
        ('<IMG ALT=x SRC=" ../a b.jpg?w=1&amp;h=2\n">', "https://site.test/a%20b.jpg?w=1&h=2"),
        ('<img alt=x src="//cdn.test/a.jpg">', "https://cdn.test/a.jpg"),
        (
            '<base target=_top><base href="/img/"><img alt=x src=a.jpg>',
            "https://site.test/img/a.jpg",
        ),
        (
            '<img alt=x src=s.jpg srcset="m.jpg 640w, w_9,h_9/l.jpg 1280w,t.jpg 90w">',
            HERE + "w_9,h_9/l.jpg",
        ),
        ('<img alt=x srcset="a.jpg, b.jpg 1.5x">', HERE + "b.jpg"),
        (
            '<picture><source srcset="a.webp 1x, b.webp 2x"><img alt=x src=a.jpg></picture>',
            HERE + "b.webp",
        ),
        ('<img alt=x src="data:image/gif;base64,R0" data-src=a.jpg width=1>', HERE + "a.jpg"),
        ("<img alt=x src=spinner.gif data-original=a.jpg srcset=blank.gif>", HERE + "a.jpg"),
        ("<img alt=x src=blank.gif><noscript><img alt=x src=a.jpg></noscript>", HERE + "a.jpg"),
        ("<img alt=x src=a.jpg data-lazy=true data-src='/{width}.jpg'>", HERE + "a.jpg"),
        (
            "<picture><source srcset='a.jpg 9w'><source srcset='b.jpg 99w'><img alt=x>",
            HERE + "b.jpg",
        ),
        ("<picture><source srcset=a.jxl type=image/jxl><img alt=x src=a.jpg>", HERE + "a.jpg"),
        ("<img alt=x src=a.jpg><img alt=x src=./a.jpg>", HERE + "a.jpg"),
    ],
)
def test_the_best_address_is_found(html, url):
    assert found(html) == [(url, "x")]


@pytest.mark.parametrize(
    "html",
    [
        "<img src=a.jpg><img src=a.jpg alt=' '><img alt=x>",
        "<img alt=x src=a.gif width=1 height=1><img alt=x src=/i/Spacer.gif><img alt=x src=a.svg>",
        "<img alt=x src='javascript:go()'><img alt=x src=file:///a.jpg><img alt=x src=http://[>",
        "<!-- <img alt=x src=a.jpg> --><script>'<img alt=x src=a.jpg>'</script>",
        '<meta name="ROBOTS" content="follow, NoImageAI"><img alt=x src=a.jpg>',
        '<meta name="robots" content="none"><img alt=x src=a.jpg>',
    ],
)
def test_what_is_dropped(html):
    assert found(html) == []


def test_only_rules_for_us_count():
    assert found('<meta name="otherbot" content="noindex"><img alt=x src=a.jpg>')
    assert not found("<img alt=x src=a.jpg>", headers=["noai"])


def test_text_comes_from_the_alt_or_else_the_figure():
    figure = "<figure><a><img src=%s></a><figcaption>A <b>cat</b>,<br>asleep</figcaption></figure>"
    texts = [
        text for _, text in found(figure % "a.jpg" + figure % "b.jpg alt='Tom &amp;  J&eacute;r'")
    ]
    assert texts == ["A cat, asleep", "Tom & Jér"]


@pytest.mark.parametrize(
    ("head", "encoding", "charset"),
    [
        ("", "utf-8", None),
        ("", "utf-16", None),
        ("<meta charset=utf-8>", "cp1251", "windows-1251"),
        (
            " " * 3000 + '<meta http-equiv=content-type content="text/html; charset=KOI8-R">',
            "koi8-r",
            None,
        ),
    ],
    ids=range(4),
)
def test_the_declared_encoding_is_used(head, encoding, charset):
    assert found(f"{head}<img src=a.jpg alt=кот>".encode(encoding), charset)[0][1] == "кот"


def record(url, body, kind="response", type="application/http; msgtype=response"):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {type}\r\n"
    return gzip.compress(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n")


def response(url, body, type="text/html", status="200 OK", headers=""):
    body = body.encode() if isinstance(body, str) else body
    return record(
        url, f"HTTP/1.1 {status}\r\nContent-Type: {type}\r\n{headers}\r\n".encode() + body
    )


def links(project, source, **settings):
    project.define(links={"stage": "crawl", "source": source} | settings)
    step = project.run().steps["links"]
    return pq.read_table(f"{step.output}/links-00000.parquet").to_pylist(), step.metrics


def test_archived_images_are_taken_with_no_request(project, site):
    html = "".join(f"<img src={name}.png alt='number {name}'>" for name in (1, 2, 3))
    squeezed = gzip.compress(html.encode())
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(squeezed), squeezed)
    coding = "Transfer-Encoding: chunked\r\nContent-Encoding: gzip\r\n"
    pages = response(site.url("a"), chunked, headers=coding) + response(site.url("b"), html)
    project.write(
        "in/a.warc.gz", pages + response(site.url("c"), "<img src=4.png alt=x>", status="404 No")
    )
    held = response(site.url("1.png"), picture(1), "image/png")
    project.write(
        "in/b.warc.gz",
        held
        + response(site.url("3.png"), picture(3), "image/png", headers="X-Robots-Tag: noai\r\n"),
    )
    project.define(
        links={"stage": "crawl", "source": "in"},
        data={"stage": "ingest", "from_": "links", "allow_hosts": "127.0.0.1"},
    )
    metrics = project.run().steps["links"].metrics
    assert (metrics["links"], metrics["archived"], metrics["dropped/image_opted_out"]) == (2, 1, 1)
    rows = project.rows()
    assert captions(rows) == {site.url(f"{n}.png"): [f"number {n}"] for n in (1, 2)}
    assert json.loads(rows[site.url("1.png")].columns) == {"page_url": site.url("a")}
    assert site.requests == {"2.png": 1}


def wat(url, head, images):
    tags = [{"path": "IMG@/src", "url": src, "alt": alt} for src, alt in images] + [
        {"path": "A@/href", "url": "x"}
    ]
    page = {"HTTP-Response-Metadata": {"HTML-Metadata": {"Head": head, "Links": tags}}}
    return record(
        url,
        json.dumps({"Envelope": {"Payload-Metadata": page}}).encode(),
        "metadata",
        "application/json",
    )


def test_wat_files_from_a_paths_list_are_each_read_once(project, site):
    first = wat(PAGE, {"Base": "/img/"}, [("a.jpg?x=1&amp;y=2", "caf&eacute;"), ("b.jpg", "")])
    first += wat(PAGE, {"Metas": [{"name": "robots", "content": "noai"}]}, [("c.jpg", "no")])
    site.routes = {
        "cc/0.warc.wat.gz": reply(200, first),
        "cc/1.warc.wat.gz": reply(200, wat(PAGE, {}, [("d.jpg", "d")])),
    }
    project.write("wat.paths.gz", gzip.compress(b"cc/0.warc.wat.gz\n"))
    with pytest.raises(SettingsError, match="paths_base"):
        links(project, "wat.paths.gz")
    (row,), _ = links(project, "wat.paths.gz", paths_base=site.url(""))
    assert (row["url"], row["caption"], row["page_url"]) == (
        "https://site.test/img/a.jpg?x=1&y=2",
        "café",
        PAGE,
    )
    project.write("wat.paths.gz", gzip.compress(b"cc/0.warc.wat.gz\ncc/1.warc.wat.gz\n"))
    assert len(links(project, "wat.paths.gz", paths_base=site.url(""))[0]) == 2
    assert set(site.requests.values()) == {1}


def test_a_cut_off_archive_gives_what_it_has_and_says_so(project):
    whole = response(PAGE, "<img src=a.jpg alt=x>") + response(
        PAGE, picture(size=(99, 99)), "image/png"
    )
    project.write("a.warc.gz", whole[:-5000])
    project.write("b.warc", "not an archive")
    rows, metrics = links(project, "*.warc*")
    assert ([row["url"] for row in rows], metrics["damaged_files"]) == ([HERE + "a.jpg"], 2)


def test_a_download_that_breaks_off_is_not_stored_as_a_result(project, site):
    archive = response(PAGE, "<img src=a.jpg alt=x>") + response(PAGE, "<img src=b.jpg alt=x>")

    def breaks_off(request):
        request.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(archive), archive[:-30])
        )
        request.close_connection = True

    site.routes = {"0.warc.gz": breaks_off}
    project.write("warc.paths", "0.warc.gz")
    project.define(links={"stage": "crawl", "source": "warc.paths", "paths_base": site.url("")})
    project.run(expect_ok=False)
    site.routes = {"0.warc.gz": reply(200, archive)}
    assert project.run().steps["links"].metrics["links"] == 2


def test_saved_pages_use_their_own_address_and_the_files_beside_them(project):
    project.write("secret.png", picture())
    project.write("in/My page_files/1.png", picture(1))
    tags = "<img src='My%20page_files/1.png' alt=saved>"
    tags += "<img src=2.jpg alt=linked><img src=../secret.png alt=out>"
    project.write("in/My page.html", f"<link rel=canonical href={PAGE}>{tags}")
    project.write(
        "in/bare.htm", "<img src=3.jpg alt=unknown><img src=//cdn.test/4.jpg alt=absolute>"
    )
    rows, _ = links(project, "in")
    assert {row["caption"]: (row["url"], bool(row["tar"])) for row in rows} == {
        "saved": ("My page_files/1.png", True),
        "linked": (HERE + "2.jpg", False),
        "out": ("https://site.test/secret.png", False),
        "absolute": ("https://cdn.test/4.jpg", False),
    }
    rows, _ = links(project, "in", base_url="https://mirror.test/x")
    assert "https://mirror.test/x/3.jpg" in [row["url"] for row in rows]
