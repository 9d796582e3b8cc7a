"""nginx on many loopback addresses, and the pictures that it serves."""

import random
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

HOSTS = [f"127.0.{1 + number // 100}.{1 + number % 100}" for number in range(200)]
HTTP_PORT, HTTPS_PORT = 8780, 8743
# The echo module comes with Debian's nginx-light.
CONFIG = """\
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off; master_process off; pid {folder}/nginx.pid; error_log {folder}/error.log;
worker_rlimit_nofile 20000;
events {{ worker_connections 16000; }}
http {{
  access_log off; sendfile on; tcp_nodelay on; log_not_found off; open_file_cache max=2000;
  types {{ image/jpeg jpg; image/png png; image/webp webp; }}
  server {{
    {listen}
    ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.key;
    root {folder}/www;
    location ~ ^/slow(/.*)$ {{ echo_sleep 0.2; echo_exec $1; }}
    location /hang {{ echo_sleep 600; }}
  }}
}}
"""


def make_pictures(photos: Path, www: Path) -> dict[str, list[str]]:
    """Returns the files' names by kind."""
    www.mkdir(parents=True, exist_ok=True)
    kinds: dict[str, list[str]] = {kind: [] for kind in ("original", "web", "large", "png", "webp")}

    def place(kind: str, ending: str) -> Path:
        kinds[kind].append(f"{kind}{len(kinds[kind])}.{ending}")
        return www / kinds[kind][-1]

    for path in sorted((photos / "small").iterdir()):
        place("original", "jpg").write_bytes(path.read_bytes())
        image = Image.open(path).convert("RGB")
        scale = 500 / max(image.size)
        image = image.resize(
            (round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS
        )
        image.save(place("web", "jpg"), quality=85)
        image.save(place("png", "png"), compress_level=3)
        image.save(place("webp", "webp"), quality=80)
    for path in sorted((photos / "large").iterdir()):
        place("large", "jpg").write_bytes(path.read_bytes())
    return kinds


def draw_urls(workload: str, kinds: dict[str, list[str]], count: int) -> list[str]:
    chance = random.Random(0)
    mix = {"original": 30, "web": 30, "large": 30, "png": 5, "webp": 5}
    urls = []
    for number in range(count):
        kind = chance.choices(list(mix), list(mix.values()))[0] if workload == "mix" else "web"
        path = chance.choice(kinds[kind])
        if workload == "latency":
            path = chance.choices([f"slow/{path}", "slow/gone.jpg", "hang"], [95, 2.5, 2.5])[0]
        scheme, port = ("https", HTTPS_PORT) if workload == "https" else ("http", HTTP_PORT)
        urls.append(f"{scheme}://{chance.choice(HOSTS)}:{port}/{path}?n={number}")
    return urls


@contextmanager
def serving(folder: Path) -> Iterator[Path]:
    """Serves `folder/www`. Gives the one certificate that a client has to trust."""

    def openssl(*arguments: str) -> None:
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        subprocess.run(
            ["openssl", "req", "-x509", *key, *arguments],
            cwd=folder,
            check=True,
            capture_output=True,
        )

    openssl(
        "-keyout", "ca.key", "-out", "ca.pem", "-subj", "/CN=ca", "-addext", "keyUsage=keyCertSign"
    )
    openssl(
        *("-keyout", "server.key", "-out", "server.pem", "-subj", "/CN=server", "-CA", "ca.pem"),
        *("-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"),
        *("-addext", "subjectAltName=" + ",".join(f"IP:{host}" for host in HOSTS)),
    )
    listen = " ".join(
        f"listen {host}:{HTTP_PORT}; listen {host}:{HTTPS_PORT} ssl;" for host in HOSTS
    )
    (folder / "nginx.conf").write_text(CONFIG.format(folder=folder, listen=listen))
    with subprocess.Popen(
        ["nginx", "-c", folder / "nginx.conf", "-e", folder / "error.log"]
    ) as nginx:
        try:
            while nginx.poll() is None and not _answers():
                time.sleep(0.1)
            yield folder / "ca.pem"
        finally:
            nginx.terminate()


def _answers() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOSTS[-1], HTTP_PORT)) == 0
