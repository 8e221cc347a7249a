"""A port that `erne serve` keeps for Serve's proxy."""

import socket

import pytest
from ray.serve._private.http_util import set_socket_reuse_port

from erne_cluster.deployments.ports import reserve_port
from erne_workers.errors import ConfigError
from tests.support.server import free_ports

HOST = "127.0.0.1"


@pytest.fixture
def address():
    (port,) = free_ports(1)
    return HOST, port


def listen_as_the_proxy_does(address):
    proxy = socket.socket()
    set_socket_reuse_port(proxy)
    proxy.bind(address)
    proxy.listen()
    proxy.settimeout(10)
    return proxy


def connect_and_hang_up(server, address):
    """The server closes first, so its end of the connection stays in TIME_WAIT."""
    with socket.create_connection(address) as client:
        connection, _ = server.accept()
        connection.close()
        assert client.recv(1) == b""


def random_port():
    with socket.socket() as other:
        set_socket_reuse_port(other)  # as gRPC's servers do
        other.bind((HOST, 0))
        return other.getsockname()[1]


def test_no_socket_is_given_a_reserved_port_at_random(address):
    _, port = address
    with reserve_port(*address, "--port"):
        assert all(random_port() != port for _ in range(100_000))
    assert any(random_port() == port for _ in range(2_000_000))


def test_the_proxy_gets_every_connection_to_a_reserved_port(address):
    with reserve_port(*address, "--port"), listen_as_the_proxy_does(address) as proxy:
        for _ in range(20):
            connect_and_hang_up(proxy, address)


@pytest.mark.parametrize("host", [HOST, "0.0.0.0"])
def test_of_two_servers_that_start_together_the_second_is_refused(address, host):
    _, port = address
    with reserve_port(*address, "--port"), pytest.raises(ConfigError, match=r"in use.*another --grpc-port"):
        reserve_port(host, port, "--grpc-port")


def test_the_port_of_a_running_proxy_is_refused(address):
    with listen_as_the_proxy_does(address), pytest.raises(ConfigError, match="Address already in use"):
        reserve_port(*address, "--port")


@pytest.mark.parametrize("listen", [listen_as_the_proxy_does, socket.create_server])
def test_a_server_can_start_as_soon_as_the_last_one_has_stopped(address, listen):
    with listen(address) as server:
        connect_and_hang_up(server, address)
    with reserve_port(*address, "--port"), listen_as_the_proxy_does(address) as proxy:
        connect_and_hang_up(proxy, address)
