"""As much of the zeusd daemon as Zeus's client needs, on a socket of the test's own."""

import contextlib
import json
import os
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import nvml_stand_in
from energy_jobs import Clock

CPU_WATTS, DRAM_WATTS = 90, 12


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/discover":
            devices = {"gpus": [{"id": 0, "name": "Stand-in"}], "cpus": [{"id": 0, "dram_available": True}]}
            self.answer(
                {**devices, "enabled_api_groups": ["gpu-read", "gpu-control", "cpu-read"], "auth_required": False}
            )
        else:
            microseconds = round(1e6 * Clock.now)
            self.answer({0: {"cpu_energy_uj": CPU_WATTS * microseconds, "dram_energy_uj": DRAM_WATTS * microseconds}})

    def do_POST(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        nvml_stand_in.gpus()[int(query["gpu_ids"])].limit = int(query["power_limit_mw"]) / 1000
        self.answer({})

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def zeusd():
    os.environ["ZEUSD_SOCK_PATH"] = "zeusd.sock"  # relative, since a socket's path must be short
    with socketserver.UnixStreamServer("zeusd.sock", Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield
        server.shutdown()
