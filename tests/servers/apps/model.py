"""Listens at once, and answers 503 for the second that it takes to load."""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOADED = time.monotonic() + 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if time.monotonic() > LOADED else 503)
        self.end_headers()
        self.wfile.write(b"hello\n")


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
