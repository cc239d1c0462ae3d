"""A folder served over HTTP on loopback, which counts what it sends."""

import functools
import threading
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        with self.server.lock:
            self.server.gets[self.path] += 1
        super().do_GET()

    def log_message(self, *_):
        pass


class Served(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.gets, self.lock = Counter(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
