"""A real drafter behind a real gRPC stream, and behind a real Unix socket."""

import contextlib
import socket
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from erne_workers.assembly import build_drafter
from erne_workers.drafter.server import DraftServer
from erne_workers.errors import ConfigError
from erne_workers.speculation.forest import Forest
from erne_workers.speculation.shape import TreeShape
from erne_workers.transport import codec, unix_socket
from erne_workers.transport.link import RemoteLink, SocketLink, connect
from tests.support.engines import (
    drafts_of,
    engine_with,
    greedy_request,
    mixed_requests,
    tiny_config,
    tiny_engine,
    tokens_of,
)
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("patient_verifier")

REQUESTS = mixed_requests(speculation="tree:8")
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def priming(verifier, token=5):
    return greedy_request([token], torch.ones(1, 32), TreeShape(4, 2, 2), verifier=verifier)


@pytest.fixture
def server():
    server = DraftServer(build_drafter(tiny_config(), 8), "127.0.0.1", "secret")
    yield server
    server.stop()


@pytest.fixture(params=[RemoteLink, SocketLink])
def link_to(request, server):
    """Makes links to the server, by each wire in turn."""
    return lambda name="remote", bulk=None: request.param(name, server.address, "secret", bulk)


@pytest.fixture
def gate(server):
    """An event that the drafter waits for before each batch. `gate.batches` has each batch's verifiers."""
    gate = threading.Event()
    gate.batches = []
    draft = server.drafter.draft

    def draft_when_let(requests):
        gate.batches.append(sorted(request.verifier for request in requests))
        gate.wait(10)
        return draft(requests)

    server.drafter.draft = draft_when_let
    return gate


@pytest.mark.parametrize("bulk", [False, True])
def test_remote_drafts_equal_colocated_ones(server, link_to, bulk):
    link = link_to(bulk=server.answer)
    engine = engine_with([link], bulk_bytes=2000 if bulk else 1e9)
    assert drafts_of(engine, REQUESTS) == drafts_of(tiny_engine(), REQUESTS)
    until(lambda: len(server.drafter.windows) == 0)


def test_a_drafter_that_dies_costs_no_token(server, link_to):
    engine = engine_with([link_to()])
    engine.on_finish = lambda _: server.stop()
    requests = mixed_requests(1, 5, speculation="tree:8") + REQUESTS[1:]
    assert tokens_of(engine.generate(requests)) == tokens_of(tiny_engine().generate(requests))
    assert engine.stats.drafter_fallbacks >= 1


def test_a_full_drafter_forgets_the_oldest_sequence(server, link_to):
    engine = engine_with([link_to()])
    requests = mixed_requests(20, speculation="tree:8")
    assert tokens_of(engine.generate(requests)) == tokens_of(tiny_engine().generate(requests))
    assert engine.stats.accepted > 0 and engine.stats.drafter_fallbacks == 0


def test_it_batches_across_verifiers_and_forgets_one_that_leaves(server, link_to, gate):
    links = {name: link_to(name) for name in "abc"}
    replies = [links["a"].submit(priming("a"))]
    until(lambda: gate.batches)
    replies += [links[name].submit(priming(name)) for name in "bc"]
    until(lambda: len(server._waiting) == 2)
    gate.set()
    assert all(len(reply.result(10).forest) == 4 for reply in replies)
    assert gate.batches == [["a"], ["b", "c"]] and len(server.drafter.windows) == 3
    links["b"].close()
    until(lambda: len(server.drafter.windows) == 2)


def test_a_wrong_secret_is_turned_away(server, link_to):
    link = connect("remote", server.address, "wrong")
    with pytest.raises(ConnectionError, match=r"UNAUTHENTICATED|closed"):
        link.submit(priming("a")).result(10)
    assert len(server.drafter.windows) == 0
    assert link_to().submit(priming("a")).result(10).forest


def test_the_sockets_name_is_not_enough_to_use_it(server):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(unix_socket.socket_name(server.address, "secret"))
        client.sendall(bytes(32))
        assert b"UNAUTHENTICATED" in client.makefile("rb").read()


def test_a_bad_request_ends_only_its_own_stream(server, link_to):
    link = link_to()
    with pytest.raises(ConnectionError, match="INVALID_ARGUMENT"):
        link.submit(priming("a", token=128)).result(10)
    assert link.closed and len(server.drafter.windows) == 0
    with pytest.raises(ConnectionError, match="closed"):
        link.submit(priming("a")).result(10)
    assert link_to().submit(priming("a")).result(10).forest


def test_the_socket_is_used_only_where_the_drafter_has_one(server):
    assert isinstance(connect("near", server.address, "secret"), SocketLink)
    server._socket_server.stop()  # as it looks from another node
    link = connect("far", server.address, "secret")
    assert isinstance(link, RemoteLink) and link.submit(priming("a")).result(10).forest


def test_a_hung_drafter_blocks_no_send_and_its_replies_come_in_order(server, link_to, gate):
    link = link_to()
    first = link.submit(priming("a"))
    until(lambda: gate.batches)
    larger_than_any_buffer = priming("b" * (40 << 20))._replace(epochs=np.array([2]))
    replies = [first, link.submit(larger_than_any_buffer)]
    replies.append(link.submit(priming("a")._replace(epochs=np.array([3]))))
    with pytest.raises(TimeoutError):
        first.result(0.01)
    assert not any(reply.done() for reply in replies)
    gate.set()
    until(lambda: len(gate.batches) == 3)  # though nobody looks at the replies
    assert [reply.result(10).epochs.tolist() for reply in replies] == [[1], [2], [3]]


def test_closing_a_link_fails_what_it_waits_for(server, link_to, gate):
    link = link_to()
    reply = link.submit(priming("a"))
    threading.Timer(0.05, link.close).start()
    with pytest.raises(ConnectionError):
        reply.result(5)
    gate.set()


def test_a_stopping_drafter_serves_its_streams_until_they_end(server, link_to):
    link = link_to()
    link.submit(priming("a")).result(10)
    stopping = threading.Thread(target=server.stop, args=(60,))
    stopping.start()
    stopping.join(0.1)
    assert stopping.is_alive() and link.submit(priming("b")).result(10).forest
    link.close()
    until(lambda: not stopping.is_alive())


def test_a_reply_that_lay_in_the_socket_says_for_how_long(server):
    reply = SocketLink("near", server.address, "secret").submit(priming("a"))
    until(lambda: server.busy_seconds)
    time.sleep(0.3)
    assert reply.result(10).unread_seconds > 0.1


@seeded
@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.integers(0, 5),
    st.sampled_from([0, 2, 5]),
)
def test_a_request_survives_the_wire(dtype, positions, width):
    features = torch.randn(width, positions).to(dtype).T
    request = priming("é")._replace(tokens=np.arange(positions), features=features, released=np.arange(width))
    decoded = codec.decode_request(codec.encode_request(request))
    assert decoded[:2] == request[:2] and decoded.features.dtype == dtype and decoded.features.equal(features)
    for name in ("epochs", "starts", "counts", "primes", "temperatures", "noise_keys", "tokens", "released"):
        np.testing.assert_array_equal(getattr(decoded, name), getattr(request, name), strict=True)


def test_the_trees_that_are_being_verified_survive_the_wire():
    verifying = Forest.of_tree([5, 6, 7], [-1, 0, 0], [0, -0.5, -1])
    assert codec.decode_request(codec.encode_request(priming("a"))).verifying is None
    decoded = codec.decode_request(codec.encode_request(priming("a")._replace(verifying=verifying)))
    np.testing.assert_array_equal(decoded.verifying.nodes, verifying.nodes)


def test_features_are_read_where_they_arrived():
    data = codec.encode_request(priming("a"))
    offset = codec.decode_request(data).features.data_ptr() - np.frombuffer(data, np.uint8).ctypes.data
    assert offset == len(data) - 32 * 4


@pytest.fixture(scope="module")
def messages():
    reply = build_drafter(tiny_config(), 1).draft([priming("a")])[0]
    return codec.encode_request(priming("a")), codec.encode_reply(reply)


@settings(seeded, max_examples=600)
@given(data=st.data())
def test_any_bytes_give_a_message_or_a_clear_error(messages, data):
    damaged = bytearray(data.draw(st.sampled_from(messages)))
    damaged[data.draw(st.integers(0, 120))] = data.draw(st.integers(0, 255))
    for raw in (
        bytes(damaged),
        bytes(damaged[: data.draw(st.integers(0, 200))]),
        data.draw(st.binary(max_size=40)),
    ):
        with contextlib.suppress(codec.CodecError, ConfigError):
            assert codec.decode_request(raw).features.nbytes <= len(raw)
        with contextlib.suppress(codec.CodecError):
            assert codec.decode_reply(raw).forest.nodes.nbytes <= len(raw)
