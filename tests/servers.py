"""HTTP servers on loopback that count what they send, and fail on request."""

import contextlib
import http.client
import threading
import zlib
from collections import Counter
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


@dataclass
class Answer:
    status: int | None = 200  #: None closes the connection without a word.
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    delay: float = 0
    cut: bool = False  #: Whether the connection closes half way through the body.


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        server = self.server
        answer = server.answer_to(self)
        with server.lock:
            server.gets[self.path] += self.command == "GET"
            answer = server.fault(self, answer) or answer
        if server.closing.wait(answer.delay) or answer.status is None:
            return
        with contextlib.suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in ({"Content-Length": len(answer.body)} | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(answer.body[: len(answer.body) // 2 if answer.cut else None])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    """Set `fault` to a function of the request and its answer, which may return another answer."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.gets, self.lock, self.closing = Counter(), threading.Lock(), threading.Event()
        self.fault = lambda request, answer: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Served(_Server):
    """A folder's files, with no listings and no ranges. `mark` is ETag, Last-Modified or None."""

    def __init__(self, folder, mark="ETag"):
        super().__init__()
        self.folder, self.mark = Path(folder), mark

    def file_of(self, request):
        return self.folder / unquote(request.path).lstrip("/")

    def answer_to(self, request):
        file = self.file_of(request)
        try:
            return self.holding(file.read_bytes(), file.stat().st_mtime)
        except OSError:
            return Answer(404)

    def holding(self, body, written):
        marks = {"ETag": f'"{zlib.crc32(body)}"', "Last-Modified": formatdate(written, usegmt=True)}
        return Answer(200, body, {self.mark: marks[self.mark]} if self.mark else {})


class Relay(_Server):
    """It passes requests on to another port of this machine, so a fault loses only the reply."""

    def __init__(self, port):
        super().__init__()
        self.port = port

    def answer_to(self, request):
        if request.headers["Expect"]:
            request.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as onward:
            headers = {name: v for name, v in request.headers.items() if name != "Expect"}
            onward.request(request.command, request.path, body, headers)
            reply = onward.getresponse()
            return Answer(reply.status, reply.read(), dict(reply.getheaders()))
