"""The images of an HTML page."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote

import webencodings
from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser, LexborNode

from stages.crawl.links import SAVED, SPACER, Harvest, resolve, source_of
from stages.fetch.opt_outs import ALWAYS_ADDRESSED

AS_WRITTEN = LexborDocumentOptions.WO_EVENTS
LARGEST_PAGE = 16 << 20
# Lazy loaders keep the real address in a data attribute, and a placeholder in src.
LAZY_SRC = ("data-src", "data-original", "data-lazy-src", "data-lazy", "data-orig-src")
ADDRESS = re.compile(r"[^{}./]*[./][^{}]*")  # Not a flag or a template.
UNREADABLE_TYPES = ("image/svg+xml", "image/jxl")
SRCSET = ("data-srcset", "data-lazy-srcset", "srcset")
CANDIDATE = re.compile(r"[\s,]*(\S+?)(?:,+(?=\s|$)|\s+([\d.]*)([wx]?)[^,]*|$)")
DECLARED_CHARSET = re.compile(rb"""<meta[^>]{0,200}?charset\s*=\s*["']?([\w-]+)""", re.I)
SAVED_FROM = re.compile(rb"<!-- saved from url=\(\d+\)(https?://\S+) -->")
ROBOTS_TAGS = f"meta:is({', '.join(f'[name={name!r} i]' for name in sorted(ALWAYS_ADDRESSED))})"

Attributes = Mapping[str, str | None]


def read_page(
    harvest: Harvest, html: bytes, url: str, charset: str | None, headers: Sequence[str]
) -> None:
    """`headers` are the values of X-Robots-Tag."""
    tree = _parse(html, charset)
    base = _base(tree, url)
    _read_images(harvest, tree, url, headers, lambda reference: resolve(base, reference))


def read_saved_page(
    harvest: Harvest, html: bytes, name: str, saved_images: Collection[str]
) -> None:
    """An image that was saved with the page is linked by its name, below SAVED."""
    tree, on_disk = _parse(html, None), SAVED + quote(name)
    if folder := harvest.settings.base_url:
        url = resolve(folder.rstrip("/") + "/", "./" + quote(name))
    else:
        url = _own_address(tree, html)
    base = _base(tree, url or on_disk)

    def locate(reference: str) -> str | None:
        saved = (resolve(on_disk, reference) or "").partition("?")[0]
        if saved.startswith(SAVED) and source_of(saved) in saved_images:
            return saved
        found = resolve(base, reference)
        if not url and reference.startswith("//"):
            return resolve("https://saved.invalid", reference)
        return None if found and found.startswith(SAVED) else found

    _read_images(harvest, tree, url or name, (), locate)


def _parse(html: bytes, charset: str | None) -> LexborHTMLParser:
    """A byte-order mark wins, then the HTTP header, then the page's own declaration."""
    encoding = charset and webencodings.lookup(charset)
    # Real pages declare it far later than the 1,024 bytes that the standard allows.
    if not encoding and (declared := DECLARED_CHARSET.search(html, 0, 1 << 15)):
        encoding = webencodings.lookup(declared[1].decode().lower().replace("utf-16", "utf-8"))
    if (encoding or webencodings.UTF8).name == "utf-8" and not html.startswith((b"\xff", b"\xfe")):
        return LexborHTMLParser(html, options=AS_WRITTEN)
    return LexborHTMLParser(webencodings.decode(html, encoding or "utf-8")[0], options=AS_WRITTEN)


def _base(tree: LexborHTMLParser, url: str) -> str:
    declared = next(filter(None, (tag.attributes.get("href") for tag in tree.tags("base"))), None)
    return (declared and resolve(url, declared)) or url


def _own_address(tree: LexborHTMLParser, html: bytes) -> str | None:
    if mark := SAVED_FROM.search(html, 0, 4096):
        return mark[1].decode(errors="replace")
    for tag in (
        tree.head.css('link[rel="canonical" i], meta[property="og:url"]') if tree.head else ()
    ):
        address = resolve(SAVED, tag.attributes.get("href") or tag.attributes.get("content") or "")
        if address and not address.startswith(SAVED):
            return address
    return None


def _read_images(
    harvest: Harvest,
    tree: LexborHTMLParser,
    page: str,
    headers: Sequence[str],
    locate: Callable[[str], str | None],
) -> None:
    robots = [tag.attrs.get("content") or "" for tag in tree.css(ROBOTS_TAGS)]
    if not harvest.admits_page([*headers, *robots]):
        return
    for image in tree.tags("img"):
        attributes = image.attributes
        text = (attributes.get("alt") or "").strip() or _figure_caption(image)
        reference = _reference(image, attributes) if text else ""
        # A lazy image's size may be its placeholder's.
        too_small = reference == attributes.get("src") and _is_small(
            attributes, harvest.settings.min_size
        )
        harvest.add(
            reference if too_small else reference and locate(reference), text, page, too_small
        )


def _reference(image: LexborNode, attributes: Attributes) -> str:
    """The best address that the tag offers: the largest, and a placeholder as a last resort."""
    tags, parent = [attributes], image.parent
    if parent and parent.tag == "picture":
        sources = (child.attributes for child in parent.iter() if child.tag == "source")
        tags += [tag for tag in sources if tag.get("type") not in UNREADABLE_TYPES]
    sets = [srcset for tag in tags for name in SRCSET if (srcset := tag.get(name))]
    offered = [url for _, url in sorted(map(_largest, sets), key=lambda pair: -pair[0])]
    offered += [text for name in LAZY_SRC if ADDRESS.fullmatch(text := attributes.get(name) or "")]
    offered.append(attributes.get("src") or "")
    real = [text for text in offered if text.lstrip()[:5].lower() not in ("", "data:")]
    if len(real) > 1:
        return next((text for text in real if not SPACER.search(f"/{text}")), real[0])
    return real[0] if real else ""


def _largest(srcset: str) -> tuple[float, str]:
    best, largest = "", -1.0
    for url, amount, unit in CANDIDATE.findall(srcset[:20_000]):
        with suppress(ValueError):
            if (size := float(amount or 1) * (1 if unit == "w" else 500)) > largest:
                best, largest = url, size
    return largest, best


def _is_small(attributes: Attributes, least: int) -> bool:
    for name in ("width", "height"):
        pixels = (attributes.get(name) or "").strip().removesuffix("px")
        if pixels.isdecimal() and int(pixels[:9]) < least:
            return True
    return False


def _figure_caption(image: LexborNode) -> str:
    node = image.parent
    for _ in range(5):
        if node is None or node.tag == "figcaption":
            break
        if node.tag == "figure":
            if caption := node.css_first("figcaption"):
                caption.strip_tags(["script", "style"])
                for block in caption.css("br, p, div"):
                    block.insert_before(" ")
                    block.insert_after(" ")
            return caption.text() if caption else ""
        node = node.parent
    return ""
