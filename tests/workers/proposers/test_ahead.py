"""Drafting ahead in an engine. A hit saves a round trip, and nothing changes the text."""

from concurrent.futures import Future

import numpy as np
import pytest

from erne_workers import assembly
from erne_workers.assembly import build_drafter
from erne_workers.device.graphs import Graphs
from erne_workers.drafter.drafter import Drafter, LocalLink
from erne_workers.drafter.server import DraftServer
from erne_workers.heads.files import HeadOverrides
from erne_workers.speculation.forest import Forest
from erne_workers.transport.link import RemoteLink, SocketLink
from tests.support.ahead import always_draft_ahead
from tests.support.engines import (
    accepted_length,
    answered,
    drafts_of,
    engine_with,
    mixed_requests,
    tiny_config,
    tiny_engine,
    tokens_of,
    with_speculation,
)
from tests.workers.drafter.test_siblings import changed

REQUESTS = mixed_requests(max_tokens=25, speculation="chain:3")


@pytest.fixture(scope="module")
def plain():
    return tokens_of(tiny_engine(None).generate(with_speculation(REQUESTS, "off")))


class WatchedLink(LocalLink):
    """Keeps every request, and passes each table through `spoil`."""

    def __init__(self, config, spoil=answered):
        super().__init__(build_drafter(config))
        self.requests = []
        self.spoil = spoil

    def submit(self, request):
        self.requests.append(request)
        reply = super().submit(request)
        return reply if request.verifying is None else self.spoil(reply.result())

    @property
    def round_trips(self):
        return sum(request.shape is not None and request.verifying is None for request in self.requests)


def test_a_model_that_drafts_for_itself_hits_and_saves_the_round_trips(talking_model, plain):
    config = tiny_config(talking_model, talking_model, max_sequences=1)
    link = WatchedLink(config)
    engine = engine_with([link], config)
    outcomes = always_draft_ahead(engine)
    events = engine.generate(REQUESTS)
    assert tokens_of(events) == plain and accepted_length(events) == 4
    assert outcomes.hit_rate > 0.8
    assert link.round_trips == len(REQUESTS) + outcomes.misses


@pytest.mark.parametrize(("speculation", "padded"), [("tree:12", False), ("[[0],[1],[0,0]]", True)])
def test_a_siblings_trees_are_those_of_a_round_trip(
    monkeypatch, tmp_path, talking_model, speculation, padded
):
    monkeypatch.setattr(assembly, "graphs_for", lambda *_: Graphs() if padded else None)
    monkeypatch.setattr(Drafter, "warm_up", lambda *_: None)  # it then captures on demand
    sibling = changed(tmp_path / "sibling", layers=5)
    requests = with_speculation(REQUESTS[:4], speculation)
    engine = tiny_engine(sibling, model=talking_model, max_sequences=32 if padded else 1, kv_tokens=256)
    expected = [drafts_of(engine, [request]) for request in requests]
    outcomes = always_draft_ahead(engine)
    assert [drafts_of(engine, [request]) for request in requests] == expected
    assert outcomes.hits > 10 and outcomes.misses > 0


@pytest.mark.parametrize("head", ["eagle3", "eagle2"])
@pytest.mark.parametrize("speculation", ["tree:12", "auto"])
def test_the_text_stays_through_copies_short_windows_and_preemption(plain, head, speculation):
    short_window = HeadOverrides(window=5)
    engine = tiny_engine(head, kv_tokens=128, max_model_len=80, copy_drafts=True, head_overrides=short_window)
    outcomes = always_draft_ahead(engine)
    assert tokens_of(engine.generate(with_speculation(REQUESTS, speculation))) == plain
    assert outcomes.hits and engine.stats.preemptions and not engine.stats.drafter_fallbacks


def test_a_row_that_misses_holds_up_no_row_that_hits(tmp_path, talking_model, plain):
    config = tiny_config(changed(tmp_path / "sibling", layers=5), talking_model)
    link = WatchedLink(config)
    engine = engine_with([link], config)
    outcomes = always_draft_ahead(engine)
    for request in REQUESTS:
        engine.add(request)
    mixed_steps = 0
    while engine.sequences:
        hits, misses, round_trips = outcomes.hits, outcomes.misses, link.round_trips
        engine.step()
        if outcomes.hits > hits:
            assert link.round_trips == round_trips
            mixed_steps += outcomes.misses > misses
    assert mixed_steps > 3


def test_a_block_head_drafts_as_usual(plain):
    engine = tiny_engine("dflash")
    expected = drafts_of(engine, REQUESTS)
    outcomes = always_draft_ahead(engine)
    assert drafts_of(engine, REQUESTS) == expected
    assert outcomes.hits == outcomes.misses == engine.stats.drafter_fallbacks == 0


def test_a_drafter_that_holds_only_some_rows_drafts_ahead_for_those(talking_model, plain):
    config = tiny_config(talking_model, talking_model)
    engine = engine_with([LocalLink(build_drafter(config, 3))], config)
    outcomes = always_draft_ahead(engine)
    events = engine.generate(REQUESTS)
    assert tokens_of(events) == plain and accepted_length(events) > 2
    assert outcomes.hit_rate > 0.8 and not engine.stats.drafter_fallbacks


def failed(reply):
    future = Future()
    future.set_exception(ConnectionError("it died"))
    return future


def with_unknown_tokens(reply):
    reply.forest.tokens[1] = 128
    return answered(reply)


SPOILED_TABLES = {
    "an error": failed,
    "no reply": lambda reply: Future(),
    "a node that is not being verified": lambda reply: answered(reply._replace(guesses=reply.guesses + 999)),
    "a negative node": lambda reply: answered(reply._replace(guesses=-1 - reply.guesses)),
    "too few guesses": lambda reply: answered(reply._replace(guesses=reply.guesses[1:])),
    "an id beyond the vocabulary": with_unknown_tokens,
}


@pytest.mark.parametrize("spoiled", SPOILED_TABLES)
def test_a_bad_table_costs_only_speed(plain, spoiled):
    engine = engine_with([WatchedLink(tiny_config(), SPOILED_TABLES[spoiled])])
    outcomes = always_draft_ahead(engine)
    assert tokens_of(engine.generate(REQUESTS)) == plain
    assert engine.stats.drafter_fallbacks and not outcomes.hits


def test_a_row_gets_one_tree_however_often_its_outcome_is_guessed(talking_model, plain):
    def twice(reply):
        half = np.arange(len(reply.guesses)) < len(reply.guesses) // 2
        forest = reply.forest.select(half)
        return answered(
            reply._replace(forest=Forest.join([forest, forest]), guesses=np.tile(reply.guesses[half], 2))
        )

    config = tiny_config(talking_model, talking_model)
    engine = engine_with([WatchedLink(config, twice)], config)
    outcomes = always_draft_ahead(engine)
    assert tokens_of(engine.generate(REQUESTS)) == plain and outcomes.hits > 10


@pytest.mark.usefixtures("patient_verifier")
@pytest.mark.parametrize("link_type", [RemoteLink, SocketLink])
def test_tables_cross_the_wire_and_the_drafter_may_die(talking_model, plain, link_type):
    config = tiny_config(talking_model, talking_model, max_sequences=1)
    server = DraftServer(build_drafter(config), "127.0.0.1", "secret")
    engine = engine_with([link_type("remote", server.address, "secret")], config)
    engine.on_finish = lambda _: server.stop()
    outcomes = always_draft_ahead(engine)
    events = engine.generate(REQUESTS)
    assert tokens_of(events) == plain and accepted_length({"0": events["0"]}) == 4
    assert outcomes.hits > 2 and engine.stats.drafter_fallbacks
