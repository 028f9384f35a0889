"""A local server that stands for the model hub, on which every model is gated."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def gated_hub():
    """Gives its URL, and the authorization header of each request for org/gated."""
    offered = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "org/gated" in self.path:
                offered.append(self.headers["Authorization"])
            # As on the hub, anyone may list a gated model's files, but not read them.
            if "/tree/" in self.path:
                status = 200
                reply = [{"type": "file", "path": "config.json", "size": 2, "oid": "0"}]
            elif self.path.startswith("/api/models/"):
                files = [{"rfilename": "config.json"}]
                status, reply = 200, {"id": "org/gated", "sha": "a" * 40, "siblings": files}
            else:
                status, reply = 403, {"error": "Access to this model is restricted."}
            self.send_response(status)
            if status == 403:
                self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(json.dumps(reply).encode())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", offered
        server.shutdown()
