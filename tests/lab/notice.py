"""Run in a lab node's network: stands in for AWS's metadata service on that node's loopback, with a spot notice."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from os import environ
from urllib.parse import urlsplit


class Notice(BaseHTTPRequestHandler):
    """Answers the request for a token, and then the one for the notice."""

    def do_PUT(self):
        self._answer("a-token")

    def do_GET(self):
        self._answer(json.dumps({"action": "terminate", "time": "2030-01-01T00:02:00Z"}))

    def _answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


with HTTPServer(("127.0.0.1", urlsplit(environ["ENVFLEET_METADATA_URL"]).port), Notice) as server:
    server.handle_request()
    server.handle_request()
