"""The simulated device: every kind of drafter is as good and as slow as it is said to be."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from erne_workers.assembly import build_engine
from erne_workers.config import EngineConfig
from erne_workers.device.group import RankGroup
from erne_workers.drafter.drafter import LocalLink, priming
from erne_workers.published_sizes import HEAD_8B, HEAD_70B, LLAMA_8B, LLAMA_70B
from erne_workers.request import Request
from erne_workers.simulation.ahead import EAGLE_AHEAD, SIBLING_AHEAD
from erne_workers.simulation.cards import card_named
from erne_workers.simulation.device import TEXT, PacedBackend
from erne_workers.simulation.parts import paced_backend, paced_drafter, paced_runner
from erne_workers.simulation.roofline import Roofline
from erne_workers.simulation.siblings import published_sibling
from erne_workers.speculation.policy.cost_model import UNTIMED
from erne_workers.speculation.shape import TreeShape
from erne_workers.transport.draft_messages import key_levels
from tests.support.engines import accepted_length, tiny_config, tokens_of

SIBLING = published_sibling("meta-llama/Llama-3.2-1B-Instruct", LLAMA_8B)
BLOCK_HEAD = replace(
    tiny_config("dflash").head_config,
    target=LLAMA_8B,
    sizes=LLAMA_8B.sizes,
    draft_vocab_size=LLAMA_8B.vocab_size,
    window=256,
    block_size=3,
    anchor_drafts=False,
)


def chain(levels):
    return TreeShape(nodes=levels + 1, levels=levels, top_k=1)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(PacedBackend, "wait", lambda backend: None)


def simulated(head):
    config = EngineConfig(max_sequences=8, max_model_len=256, copy_drafts=False, draft_shapes=())
    config = config.with_sizes(LLAMA_8B, head)
    backend = paced_backend(Roofline(LLAMA_8B, head, 1))
    return config, backend, paced_drafter(config, backend, 8, acceptance=0.7)


@pytest.mark.parametrize(("head", "depth"), [(HEAD_8B, 4), (SIBLING, 4), (BLOCK_HEAD, 2)])
def test_every_kind_drafts_with_the_stated_acceptance(head, depth):
    config, backend, drafter = simulated(head)
    links = [LocalLink(drafter)]
    engine = build_engine(
        config, paced_runner(config, backend, RankGroup(), 200), lambda: links, costs=UNTIMED
    )
    requests = [Request(str(number), TEXT[:5].tolist(), 200, speculation="chain:4") for number in range(8)]
    events = engine.generate(requests)
    assert tokens_of(events)["0"] == TEXT[5:205].tolist()
    assert accepted_length(events) == pytest.approx(sum(0.7**level for level in range(depth + 1)), rel=0.1)


@pytest.mark.parametrize(
    ("head", "shift", "quality"), [(HEAD_8B, 1, EAGLE_AHEAD), (SIBLING, 0, SIBLING_AHEAD)]
)
def test_drafting_ahead_hits_as_often_as_stated(head, shift, quality):
    _, _, drafter = simulated(head)
    shape = TreeShape(nodes=8, levels=3, top_k=2)
    features = torch.ones(3, head.feature_width, dtype=torch.bfloat16)
    request = priming(1, 3, features, shape)._replace(tokens=TEXT[shift : shift + 3])
    right_tokens = TEXT[shift + 2 :]  # by depth

    hits = []
    for _ in range(1000):
        tree = drafter.draft([request])[0].forest
        last_accepted = tree.reached(tree.tokens == right_tokens[tree.depths]).nonzero()[0][-1]
        outcome = (last_accepted, right_tokens[tree.depths[last_accepted] + 1])
        keys = np.zeros((key_levels(shape, tree), 1), np.int64)
        (table,) = drafter.draft([request._replace(verifying=tree, noise_keys=keys)])
        hits.append(outcome in zip(table.guesses, table.forest.tokens[table.forest.starts]))
    assert np.mean(hits) == pytest.approx(quality.hit_rate, abs=0.07)


def test_a_drafter_is_bound_by_its_cards_bandwidth():
    """A level of the 70B's head reads 0.63 billion weights in 16 bits. An L40S reads 864 GB/s at best."""
    on_h100 = Roofline(LLAMA_70B, HEAD_70B, 4)
    on_l40s = replace(on_h100, card=card_named("l40s"))
    assert on_l40s.expand(1, 1024, chain(7)) > 7 * 1.26e9 / 864e9
    assert on_l40s.expand(1, 1024, chain(7)) > 3 * on_h100.expand(1, 1024, chain(7))


def test_a_sibling_reads_its_weights_for_each_level_and_a_block_head_once():
    def seconds_per_level(head):
        roofline = Roofline(LLAMA_8B, head, 1)
        return roofline.expand(1, 100, chain(2)) - roofline.expand(1, 100, chain(1))

    assert seconds_per_level(SIBLING) > 2 * 1.23e9 / 3.35e12  # Llama-3.2-1B has 1.23 billion weights
    assert seconds_per_level(BLOCK_HEAD) < Roofline(LLAMA_8B, BLOCK_HEAD, 1).expand(1, 100, chain(1)) / 10
