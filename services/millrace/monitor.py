"""`/healthz`, `/readyz` and `/metrics` for the services that have no web server of their own."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import Gauge, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer

from millrace.settings import Settings, address

GPU_USED = Gauge("millrace_gpu_memory_used_bytes", "Of each GPU, by all processes", ["gpu"])


class _Quiet(WSGIRequestHandler):
    def log_message(self, *_: object, **__: object) -> None:
        pass


def gauges(
    name: str, text: str, values: Mapping[str, float | None], label: str | None = None
) -> list[GaugeMetricFamily]:
    """For a collector: a family with each value under its label, or nothing if all are None."""
    family = GaugeMetricFamily(f"millrace_{name}", text, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], float(value))
    return [family] if family.samples else []


def watch_gpu(uuid: str) -> None:
    """Through NVML, which takes none of the GPU's memory."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        GPU_USED.labels(uuid).set_function(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used)


def start_monitor(settings: Settings, ready: Callable[[], bool]) -> str:
    """Serves for the life of the process, and returns the URL."""
    metrics = make_wsgi_app()

    def app(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = metrics(request, respond)
            return body
        status = "200 OK" if path in ("/healthz", "/readyz") else "404 Not Found"
        if path == "/readyz" and not ready():
            status = "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [status[4:].encode()]

    server = make_server(settings.bind, settings.port or 0, app, ThreadingWSGIServer, _Quiet)
    threading.Thread(target=server.serve_forever, name="monitor", daemon=True).start()
    return f"http://{address(settings.advertise or settings.bind, server.server_port)}"
