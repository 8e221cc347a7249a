"""What a Serve config names under `grpc_servicer_functions`. Serve's proxy imports this."""

import logging
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from ray.serve.exceptions import RequestCancelledError, gRPCStatusError

from erne_proto.inference_pb2_grpc import add_InferenceServicer_to_server

ADD_SERVICES = f"{__name__}.add_services"


def _is_worth_logging(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, gRPCStatusError):
        return bool(error.grpc_code == grpc.StatusCode.INTERNAL)
    return not isinstance(error, RequestCancelledError)


def quieten_refusals() -> None:
    """Serve would log a traceback for each refused call, and for each client that leaves."""
    for name in ("ray.serve", "asyncio"):
        logging.getLogger(name).addFilter(_is_worth_logging)


def add_services(servicer: Any, server: Any) -> None:
    add_InferenceServicer_to_server(servicer, server)
    add_HealthServicer_to_server(servicer, server)
    quieten_refusals()
