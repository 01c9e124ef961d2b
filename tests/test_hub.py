"""The Hub's refusals, from a server of the test's own."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        code, kind = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        if "down" in self.path:
            return
        self.send_response(code)
        self.send_header("X-Error-Code", kind)
        self.end_headers()


@pytest.mark.parametrize(("name", "said"), [("gated", "is gated"), ("missing", "spelling"), ("down", "connection")])
def test_a_model_that_the_hub_does_not_give(tmp_path, name, said):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-m", "portamento", "inspect", f"owner/{name}"]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 2 and said in done.stderr and len(done.stderr.splitlines()) == 2, done.stderr
