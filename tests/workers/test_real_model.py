"""SmolLM2-135M-Instruct with the bundled head."""

from dataclasses import replace

import pytest

from erne_workers.assembly import local_engine
from erne_workers.config import EngineConfig
from erne_workers.device.cpu.build import instruction_sets
from erne_workers.request import Request, Sampling
from erne_workers.selftest.head_check import try_head
from erne_workers.speculation.policy.cost_model import CostModel
from tests.support.engines import FREE_NODES, accepted_length, fixed_costs, tokens_of, with_speculation
from tests.support.oracle import assert_same_text, chat_prompt, greedy, logits_of

QUESTIONS = "Why do leaves fall?", "Write a Python function that adds two numbers.", "What is 12 times 7?"


@pytest.fixture(scope="module")
def requests():
    return [Request(str(n), chat_prompt(question), 40) for n, question in enumerate(QUESTIONS)]


@pytest.fixture(scope="module")
def expected(requests):
    return {request.id: greedy(request.prompt, request.max_tokens) for request in requests}


def engine_for(**settings):
    config = EngineConfig(device="cpu", **{"kv_tokens": 2048} | settings)
    return fixed_costs(local_engine(config, CostModel()), FREE_NODES)


def check(events, requests, expected):
    for request in requests:
        assert_same_text(tokens_of(events)[request.id], expected[request.id], request.prompt)


def test_float32_equals_transformers_alone_and_mixed(requests, expected):
    engine = engine_for(dtype="float32")
    for speculation, least in (("off", 1), ("chain:3", 1.4), ("tree:16", 2.0)):
        events = engine.generate(with_speculation(requests[:1], speculation))
        check(events, requests[:1], expected)
        assert accepted_length(events) >= least
    mixed = [replace(r, speculation=s) for r, s in zip(requests, ("off", "chain:3", "tree:16"))]
    check(engine.generate(mixed), requests, expected)
    assert engine.stats.cached_tokens > 0


def test_float32_equals_transformers_across_chunks_and_preemption(requests, expected):
    engine = engine_for(dtype="float32", kv_tokens=96, prefill_chunk=13)
    events = engine.generate(with_speculation(requests, "tree:8"))
    check(events, requests, expected)
    assert engine.stats.preemptions > 0 and accepted_length(events) > 2.5


@pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")
def test_bfloat16_is_the_same_to_the_bit_at_every_setting(requests):
    seeded = [replace(r, sampling=Sampling(0.5 * n, seed=n), logprobs=2) for n, r in enumerate(requests)]
    plain, chunked = engine_for(), engine_for(prefill_chunk=11)
    assert plain.runner.backend.kernels.name == instruction_sets()[0]

    def logprobs(events):
        return {name: [one for event in own for one in event.logprobs] for name, own in events.items()}

    alone = {}
    for request in with_speculation(seeded, "off"):
        alone |= plain.generate([request])
    for speculation in ("chain:3", "tree:48", "auto"):
        events = chunked.generate(with_speculation(seeded, speculation))
        assert logprobs(events) == logprobs(alone) and tokens_of(events) == tokens_of(alone)
        assert accepted_length(events) > 1.4

    text, prompt = tokens_of(alone)["0"], requests[0].prompt
    exact = logits_of(prompt + text[:-1])[len(prompt) - 1 :].log_softmax(-1)
    assert [one.value for one in logprobs(alone)["0"]] == pytest.approx(
        exact[range(40), text].tolist(), abs=0.3
    )


def test_the_bundled_head_passes_its_trial():
    first, second, third = try_head(EngineConfig(device="cpu"))
    assert first > 0.58 and first > second > third > 0.05
