"""A smaller model as the drafter. A model that drafts for itself must have every draft accepted."""

import json
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

from erne_workers import assembly
from erne_workers.assembly import build_drafter
from erne_workers.device.graphs import Graphs
from erne_workers.drafter import sibling
from erne_workers.drafter.drafter import LocalLink
from erne_workers.drafter.server import DraftServer
from erne_workers.errors import CheckpointError
from erne_workers.request import Request, Sampling
from erne_workers.transport.link import RemoteLink
from tests.support.checkpoints import read_head, tiny_with_tokenizer, write_head
from tests.support.engines import (
    TINY,
    accepted_length,
    drafts_of,
    engine_with,
    mixed_requests,
    random_prompt,
    tiny_config,
    tiny_engine,
    tokens_of,
    with_speculation,
)
from tests.support.oracle import greedy

REQUESTS = mixed_requests(max_tokens=25, speculation="chain:3")


@pytest.fixture(scope="module")
def plain():
    return tokens_of(tiny_engine(None).generate(with_speculation(REQUESTS, "off")))


def changed(folder, layers=8, vocab_size=128):
    """The tiny model with only its first layers, or with a padded vocabulary."""
    config, tensors = read_head(tiny_with_tokenizer(folder))
    dropped = tuple(f"model.layers.{layer}." for layer in range(layers, 8))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = torch.cat([tensors[name], 9 * tensors[name][: vocab_size - 128]])
    return write_head(folder, config | {"num_hidden_layers": layers, "vocab_size": vocab_size}, tensors)


def test_a_model_foresees_itself_greedy_and_seeded(talking_model, plain):
    engine = tiny_engine(talking_model, model=talking_model)
    events = engine.generate(REQUESTS)
    assert tokens_of(events) == plain and accepted_length(events) == 4 and engine.runner.feature_width == 0


def test_its_chain_is_transformers_greedy_text(tmp_path, talking_model):
    small = changed(tmp_path / "small", layers=3)
    request = REQUESTS[4]
    engine = tiny_engine(small, model=talking_model)
    text = request.prompt + tokens_of(engine.generate([request]))[request.id]
    for (_, length), (chain,) in list(drafts_of(engine, [request]).items())[:4]:
        assert chain == greedy(text[:length], 3, small)


@pytest.mark.parametrize("speculation", ["tree:12", "auto"])
@pytest.mark.parametrize("padded", [False, True])
def test_the_text_stays_through_chunks_hits_and_preemption(
    monkeypatch, talking_model, plain, speculation, padded
):
    monkeypatch.setattr(assembly, "graphs_for", lambda *_: Graphs() if padded else None)
    settings = {"kv_tokens": 96, "max_model_len": 80, "prefill_chunk": 19, "copy_drafts": True}
    engine = tiny_engine(talking_model, model=talking_model, **settings)
    events = engine.generate(with_speculation(REQUESTS, speculation))
    assert tokens_of(events) == plain and accepted_length(events) > 1.7
    assert tokens_of(engine.generate(REQUESTS[-1:])).items() <= plain.items()  # whose pages are still there
    assert engine.stats.preemptions and engine.stats.cached_tokens and not engine.stats.drafter_fallbacks


def test_a_grammar_binds_its_drafts_too(talking_model):
    sampling = Sampling(1.0, seed=1, grammar=LLMatcher.grammar_from_regex("[ -~]{30}"))
    engine = tiny_engine(talking_model, model=talking_model)
    request = Request("0", [5, 6], 30, sampling, "tree:8")
    events = engine.generate([request])
    assert tokens_of(events) == tokens_of(engine.generate([replace(request, speculation="off")]))
    assert accepted_length(events) > 1.5


@pytest.mark.usefixtures("patient_verifier")
def test_remotely_it_reads_a_long_prompt_in_chunks_and_may_die(talking_model):
    config = tiny_config(talking_model, talking_model, prefill_chunk=32)
    server = DraftServer(build_drafter(config), "127.0.0.1", "secret")
    link = RemoteLink("remote", server.address, "secret")
    sent = []
    submit = link.submit
    link.submit = lambda request: sent.append(request) or submit(request)
    engine = engine_with([link], config)
    engine.on_finish = lambda _: server.stop()
    requests = [
        Request("0", random_prompt(0, 150), 40, speculation="chain:3"),
        Request("1", random_prompt(1, 10), 190, speculation="chain:3"),
    ]
    events = engine.generate(requests)
    assert tokens_of(events) == tokens_of(tiny_engine(None).generate(with_speculation(requests, "off")))
    assert accepted_length({"0": events["0"]}) > 2.5 and engine.stats.drafter_fallbacks
    assert max(request.counts.max(initial=0) for request in sent) == 32
    assert not any(request.features.numel() for request in sent)


def test_a_full_cache_costs_only_drafts(monkeypatch, talking_model, plain):
    monkeypatch.setattr(sibling, "CACHE_BYTES", 0)
    config = tiny_config(talking_model, talking_model)
    drafter = build_drafter(config)
    events = engine_with([LocalLink(drafter)], config).generate(REQUESTS)
    assert tokens_of(events) == plain and 1.5 < accepted_length(events) < 4
    assert drafter.windows._pool.in_use == 0


def test_vocabularies_may_be_padded_differently(tmp_path, talking_model, plain):
    padded = changed(tmp_path / "padded", vocab_size=160)
    events = tiny_engine(padded, model=talking_model).generate(REQUESTS)
    assert tokens_of(events) == plain and accepted_length(events) == 4
    engine = tiny_engine(talking_model, model=padded)
    expected = tokens_of(engine.generate(with_speculation(REQUESTS, "off")))
    assert tokens_of(engine.generate(REQUESTS)) == expected and max(expected["0"]) >= 128


def test_another_tokenizer_is_refused_with_the_first_token_that_differs(tmp_path, talking_model):
    other = tiny_with_tokenizer(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(CheckpointError, match="token 97 is 'b' in one and 'a' in the other"):
        tiny_config(other, talking_model).head_checkpoint  # noqa: B018
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        tiny_config(TINY / "target", talking_model).head_checkpoint  # noqa: B018
