"""What guards the shared server: its keys, its limits, and its handling of clients that misbehave."""

import contextlib
import json
import os
import socket
import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from erne_proto import Client
from erne_proto.inference_pb2 import GenerateRequest
from erne_proto.inference_pb2_grpc import InferenceStub
from tests.served.test_apis import COUNTING, complete, grpc_error
from tests.support.server import KEY
from tests.support.waiting import until


@pytest.fixture(scope="module")
def server(shared_server):
    return shared_server


def test_the_key_guards_everything_but_health(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        for path in ("/status", "/metrics", "/v1/models", "/openapi.json"):
            assert httpx.get(server.url + path, headers=headers).status_code == 401
        response = httpx.post(f"{server.url}/v1/completions", json={"prompt": "x"}, headers=headers)
        assert response.status_code == 401
    for method in ("GET", "HEAD"):
        assert httpx.request(method, f"{server.url}/health").status_code == 200
    with Client(server.address, api_key="wrong") as stranger:
        assert {
            grpc_error(call, "x")[0] for call in (stranger.generate, stranger.stream, stranger.tokenize)
        } == {"UNAUTHENTICATED"}
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
        assert (
            next(health.Watch(health_pb2.HealthCheckRequest(), timeout=10)).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        assert "erne.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.mark.skipif(not os.environ.get("ERNE_TEST_NAMESPACES"), reason="needs a network namespace of its own")
def test_a_server_for_loopback_refuses_other_peers(server):
    subprocess.run(["ip", "address", "add", "10.77.9.1/32", "dev", "lo"], check=True)
    with Client(server.address.replace("127.0.0.1", "10.77.9.1"), api_key=KEY) as remote:
        assert grpc_error(remote.generate, "x")[0] == "PERMISSION_DENIED"


def test_clients_that_leave_free_both_caches(server):
    endless = {"max_tokens": 1900, "ignore_eos": True, "speculation": "chain:2"}
    before = server.metric("erne_generated_tokens_total")
    stream = server.client.stream(COUNTING, **endless)
    next(stream)
    until(
        lambda: server.status()["drafters"][0]["sequences"] == 1 == server.status()["verifiers"][0]["running"]
    )
    stream.close()
    assert grpc_error(server.client.generate, COUNTING, timeout=0.5, **endless)[0] == "DEADLINE_EXCEEDED"
    with server.http.stream(
        "POST", "/v1/completions", json={"prompt": COUNTING, "stream": True} | endless
    ) as response:
        next(response.iter_lines())
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/completions", json={"prompt": COUNTING} | endless, timeout=0.5)
    until(server.holds_nothing)
    assert server.metric("erne_generated_tokens_total") - before < 1000


def test_a_client_that_stops_reading_holds_up_nobody(server):
    body = json.dumps({"prompt": COUNTING, "stream": True, "max_tokens": 12, "n": 8, "logprobs": 20}).encode()
    headers = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    head = f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n"
    before = server.metric("erne_requests_total")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", httpx.URL(server.url).port))
        stalled.sendall(head.encode() + body)
        assert complete(server).json()["usage"]["completion_tokens"] == 16
        until(lambda: server.metric("erne_requests_total") == before + 9 and server.holds_nothing())


def test_a_full_queue_refuses_at_once(server):
    endless = GenerateRequest(text="x", max_tokens=1000, ignore_eos=True, speculation="off")
    with grpc.insecure_channel(server.address) as channel:
        stub = InferenceStub(channel)
        key = [("authorization", f"Bearer {KEY}")]
        streams = [stub.GenerateStream(endless, metadata=key) for _ in range(40)]
        until(lambda: server.status()["queued"] == 8)
        response = complete(server)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert grpc_error(server.client.generate, "x")[0] == "RESOURCE_EXHAUSTED"
        assert all(stream.cancel() for stream in streams)
    until(server.holds_nothing)


def test_a_request_that_fills_the_server_shuts_out_only_its_like(server):
    with contextlib.closing(server.client.stream("x", n=40, max_tokens=1000, ignore_eos=True)) as stream:
        next(stream)
        assert complete(server, n=40).status_code == 429
        assert complete(server, max_tokens=2).json()["choices"][0]["text"] == " seven,"
    until(server.holds_nothing)


def test_limits_change_without_a_restart(server):
    def change(**limits):
        return server.http.patch("/limits", json=limits, headers=server.admin)

    assert change(max_depth=0).json()["max_depth"] == 0
    assert complete(server).json()["speculation"]["drafted"] == 0
    assert change(max_depth=16, top_k=16).status_code == 400
    change(max_depth=6).raise_for_status()
    until(lambda: complete(server).json()["speculation"]["accepted"] > 0)
