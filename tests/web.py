"""A scripted web server on loopback."""

import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers import picture


class Site(ThreadingHTTPServer):
    """Serves a picture for any /NUMBER.png. `routes` holds a handler for other paths."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.scheme = "https" if tls else "http"
        self.routes, self.log = {}, []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def url(self, path, host="127.0.0.1"):
        return f"{self.scheme}://{host}:{self.server_port}/{path}"

    @property
    def requests(self):
        return Counter(path for path, _ in self.log if path != "robots.txt")

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


def reply(status=200, body=b"", headers=()):
    def route(request):
        request.send_response(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            request.send_header(name, value)
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        request.wfile.write(body)

    return route


def endless(chunk, pause):
    def route(request):
        request.send_response(200)
        request.end_headers()
        with suppress(OSError):
            while not request.server.closing.wait(pause):
                request.wfile.write(chunk)

    return route


def usual(request):
    number = request.path[1:].partition("?")[0].removesuffix(".png")
    (reply(200, picture(int(number))) if number.isdigit() else reply(404))(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path = self.path[1:]
        self.server.log.append((path, time.monotonic()))
        routes = self.server.routes
        routes.get(path, usual if path == "robots.txt" else routes.get("*", usual))(self)

    def log_message(self, *arguments):
        pass
