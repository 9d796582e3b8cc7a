"""Small PDFs and scans, written by hand."""

import io
import zlib
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont

FONT = str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSerif.ttf"))
PROSE = [
    "The harbour master opened the gates at dawn and the",
    "first boats went out past the old stone lighthouse.",
    "Nobody on the quay expected the storm that followed",
    "later in the evening, when the nets were still full.",
]
HELVETICA = "/Type/Font/Subtype/Type1/BaseFont/Helvetica"


def scan(lines=PROSE, size=(900, 640), ink="black", paper="white"):
    page = Image.new("RGB", size, paper)
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((60, 80 + 40 * number), line, ink, ImageFont.truetype(FONT, 26))
    return page


def text(lines, x=72, y=700, font="F", size=11):
    """A content stream with the lines one below another."""
    return "".join(
        f"BT /{font} {size} Tf {x} {y - 1.25 * size * number} Td ({line}) Tj ET\n"
        for number, line in enumerate(lines)
    )


def pdf(*pages, image=None):
    """A page is its content, or that and extra entries.

    /F is Helvetica. /G draws the same glyphs, but claims that each is the character three later.
    /I is the image, and /X takes for ever to draw.
    """
    objects = []

    def add(entries, stream=None):
        data = stream.encode("latin-1") if isinstance(stream, str) else stream
        tail = b"" if data is None else b"stream\n%s\nendstream" % data
        length = "" if data is None else f"/Length {len(data)}"
        objects.append(f"<<{entries}{length}>>".encode() + tail)
        return f"{len(objects)} 0 R"

    lies = "1 begincodespacerange <00> <ff> endcodespacerange 1 beginbfrange <21> <7a> <0024>"
    wrong = add("", f"begincmap {lies} endbfrange endcmap")
    fonts = f"/Font<</F {add(HELVETICA)}/G {add(f'{HELVETICA}/ToUnicode {wrong}')}>>"
    form = "/Subtype/Form/BBox[0 0 600 800]"
    slow = add(form, "0 0 m 600 800 l 0 800 l B*\n" * 200)
    for _ in range(4):
        slow = add(f"{form}/Resources<</XObject<</X {slow}>>>>", "/X Do\n" * 6)
    shown = f"/X {slow}"
    if image:
        size = f"/Width {image.width}/Height {image.height}"
        entries = (
            f"/Subtype/Image{size}/ColorSpace/DeviceGray/BitsPerComponent 8/Filter/FlateDecode"
        )
        shown += f"/I {add(entries, zlib.compress(image.convert('L').tobytes()))}"
    tree, kids = f"{len(objects) + 2 * len(pages) + 1} 0 R", []
    for page in pages:
        content, extra = (page, "") if isinstance(page, str) else page
        extra += "" if "MediaBox" in extra else "/MediaBox[0 0 612 792]"
        resources = f"/Resources<<{fonts}/XObject<<{shown}>>>>"
        kids.append(add(f"/Type/Page/Parent {tree}/Contents {add('', content)}{resources}{extra}"))
    add(f"/Type/Pages/Count {len(kids)}/Kids[{' '.join(kids)}]")
    root = add(f"/Type/Catalog/Pages {tree}")
    file, offsets = io.BytesIO(), []
    file.write(b"%PDF-1.4\n")
    for number, body in enumerate(objects, 1):
        offsets.append(file.tell())
        file.write(b"%d 0 obj\n%s\nendobj\n" % (number, body))
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    count = len(objects) + 1
    trailer = f"trailer<</Size {count}/Root {root}>>\nstartxref\n{file.tell()}\n%%EOF"
    file.write(f"xref\n0 {count}\n0000000000 65535 f \n{table}{trailer}".encode())
    return file.getvalue()


def locked_pdf():
    entries = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]"
    return pdf(text(PROSE)).replace(b"trailer<<", b"trailer<<" + entries.encode())
