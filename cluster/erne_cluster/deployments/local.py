"""What `erne serve` does: run the whole application on a local Ray until a signal stops it.

Ray may be imported only inside `local_ray`, which sets its environment.
"""

import contextlib
import logging
import signal
import time
from collections.abc import Callable
from typing import Any

import torch

from erne_cluster.deployments.entry_points import ADD_SERVICES
from erne_cluster.deployments.local_ray import local_ray
from erne_cluster.deployments.ports import reserve_port
from erne_cluster.service.models import ServedModels
from erne_cluster.settings.placement import place_on_gpus
from erne_cluster.settings.preflight import download
from erne_cluster.settings.server import Settings
from erne_workers.errors import ErneError

APPLICATION_NAME = "erne"
_EVERY_INTERFACE = "0.0.0.0"  # where Serve's gRPC proxy listens, whatever the host
_POLL = 0.25  # seconds
_PROXY_FLUSH = 0.5  # seconds for the last chunks to pass through the proxy


class _StopSignals:
    """Counts the signals that ask the server to stop.

    It has to be polled: a signal that lands on another thread ends no wait in this one.
    """

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._receive)

    def _receive(self, *_: object) -> None:
        self.count += 1


def _deploy(settings: Settings) -> Any:
    """Start Serve and the application, without waiting for its replicas. Returns the routers' handle."""
    from ray import serve

    from erne_cluster.deployments.application import build_application

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    serve.start(
        http_options={"host": settings.host, "port": settings.port},
        grpc_options={"port": settings.grpc_port, "grpc_servicer_functions": [ADD_SERVICES]},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    target = serve.RunTarget(
        build_application(settings), name=APPLICATION_NAME, logging_config={"log_level": "WARNING"}
    )
    (routers,) = serve.run_many([target], wait_for_applications_running=False)
    return routers


def _raise_if_failed(state: Any) -> None:
    """`state` is Serve's status of an application or a deployment. Its message is a traceback."""
    if state.status == "DEPLOY_FAILED":
        cause = state.message.strip().splitlines()[-1]
        raise ErneError(f"the server failed to start: {cause}")


def _wait_until_ready(routers: Any, signals: _StopSignals) -> bool:
    """Print each deployment as it comes up. Returns False if a signal came first."""
    from ray import serve

    began = time.monotonic()
    printed: set[str] = set()
    while not signals.count:
        application = serve.status().applications[APPLICATION_NAME]
        for name, deployment in application.deployments.items():
            _raise_if_failed(deployment)
            if deployment.status == "HEALTHY" and name not in printed:
                printed.add(name)
                print(f"  {name} is up ({time.monotonic() - began:.0f} s)", flush=True)
        _raise_if_failed(application)
        if application.status == "RUNNING" and routers.is_ready.remote().result():
            return True
        time.sleep(_POLL)
    return False


def _drain(routers: Any, signals: _StopSignals) -> None:
    """Wait for the requests in progress to end, or for a second signal."""
    draining = routers.stop_admitting.remote()
    while signals.count < 2:
        with contextlib.suppress(TimeoutError):
            draining.result(timeout_s=_POLL)
            time.sleep(_PROXY_FLUSH)
            return


def serve_locally(settings: Settings, on_ready: Callable[[Settings], None]) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP, and then drain. A second signal cuts the drain short."""
    _ = settings.admin_secret  # reading it checks every key
    with (
        reserve_port(settings.host, settings.port, "--port"),
        reserve_port(_EVERY_INTERFACE, settings.grpc_port, "--grpc-port"),
    ):
        _serve(settings, on_ready)


def _serve(settings: Settings, on_ready: Callable[[Settings], None]) -> None:
    settings = place_on_gpus(settings, torch.cuda.device_count())
    download(settings)
    ServedModels(settings)  # so that a bad template or tool format fails now, and not in a replica

    print("  The files are in order; starting Ray", flush=True)
    with local_ray(settings):
        signals = _StopSignals()
        routers = _deploy(settings)
        print("  Loading the model", flush=True)
        if not _wait_until_ready(routers, signals):
            return
        on_ready(settings)
        while not signals.count:
            time.sleep(_POLL)
        _drain(routers, signals)
