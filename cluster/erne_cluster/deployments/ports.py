"""Keeps a port for Serve's proxy, which binds it only once Ray is up.

Until then, Ray's own servers and connections take ports at random, and another `erne serve` may start.
"""

import os
import socket

from erne_workers.errors import ConfigError


def reserve_port(host: str, port: int, flag: str) -> socket.socket:
    """A socket that holds the port until it is closed. If it cannot, the error names the flag to change.

    It takes no connection. Serve's proxy can bind beside it, as both set SO_REUSEPORT.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    holder = socket.socket(family)
    try:
        socket.create_server((host, port), family=family).close()  # fails on any listener, or another holder
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        _bind_beside_closed_connections(holder, host, port)
    except OSError as error:
        holder.close()
        raise ConfigError(
            f"cannot listen on {host}:{port} ({_reason(error)}): choose another {flag}"
        ) from None
    return holder


def _bind_beside_closed_connections(holder: socket.socket, host: str, port: int) -> None:
    """An earlier server's connections stay in TIME_WAIT for a minute."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or any server could listen there


def _reason(error: OSError) -> str | None:
    if error.errno and error.errno > 0:  # the others come from name resolution
        return os.strerror(error.errno)
    return error.strerror
