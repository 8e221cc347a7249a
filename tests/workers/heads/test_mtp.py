"""A checkpoint's own MTP layer, against a forward pass made of transformers' classes."""

import shutil
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
import torch

from erne_workers.assembly import build_drafter, local_engine
from erne_workers.drafter.server import DraftServer
from erne_workers.errors import ErneError
from erne_workers.heads.files import HeadOverrides
from erne_workers.models.checkpoint import Checkpoint
from erne_workers.request import Request
from erne_workers.speculation.policy.cost_model import CostModel
from erne_workers.speculation.shape import parse_speculation
from erne_workers.transport.link import RemoteLink
from tests.support.ahead import always_draft_ahead
from tests.support.engines import (
    FREE_NODES,
    TINY,
    accepted_length,
    drafts_of,
    engine_with,
    fixed_costs,
    greedy_request,
    random_prompt,
    tiny_config,
    tokens_of,
    trees_of,
    with_speculation,
)
from tests.support.mtp import ReferenceMtp, add_shard
from tests.support.oracle import greedy
from tests.support.quantized import compressed
from tests.support.qwen import qwen_model

MODELS = {
    "dense": {"family": "Qwen3_5", "tie_word_embeddings": True},
    "wrapped experts": {"family": "Qwen3_5Moe", "wrapped": True},
    "next": {"family": "Qwen3Next"},
}
DEPTH = 3
REQUESTS = [Request(str(n), random_prompt(n, 6), 16, speculation=f"chain:{DEPTH}") for n in range(2)]


class Fitted(NamedTuple):
    folder: object
    reference: ReferenceMtp
    outputs: dict  # transformers' greedy tokens, by request


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    @cache
    def make(name):
        folder = qwen_model(tmp_path_factory.mktemp("mtp"), **MODELS[name])
        outputs = {request.id: greedy(request.prompt, request.max_tokens, folder) for request in REQUESTS}
        reference = ReferenceMtp(folder).fit([request.prompt + outputs[request.id] for request in REQUESTS])
        add_shard(folder, reference.tensors(stacked_experts="wrapped" in MODELS[name]))
        return Fitted(folder, reference, outputs)

    return make


def config_of(folder, head=None, **settings):
    return replace(tiny_config(None, folder, **settings), head=head)


def colocated(config):
    return fixed_costs(local_engine(config, CostModel()), FREE_NODES)


def check_drafts(engine, model):
    events = engine.generate(REQUESTS)
    assert tokens_of(events) == model.outputs and accepted_length(events) > 2
    drafts = drafts_of(engine, REQUESTS)
    assert len(drafts) > 2 * len(REQUESTS)
    for (request_id, length), (path,) in drafts.items():
        text = REQUESTS[int(request_id)].prompt + model.outputs[request_id]
        assert path == model.reference.chain(text[:length], DEPTH)[0][: len(path)]


@pytest.mark.parametrize("name", MODELS)
def test_it_drafts_by_default_as_an_independent_pass_does(fitted, name):
    engine = colocated(config_of(fitted(name).folder))
    assert config_of(fitted(name).folder).head_name == "mtp"
    check_drafts(engine, fitted(name))
    events = engine.generate(with_speculation(REQUESTS, "tree:12"))
    assert tokens_of(events) == fitted(name).outputs and accepted_length(events) > 2


@pytest.mark.usefixtures("patient_verifier")
def test_it_drafts_remotely(fitted):
    model = fitted("wrapped experts")
    config = config_of(model.folder, "mtp")
    server = DraftServer(build_drafter(config), "127.0.0.1", "secret")
    try:
        check_drafts(engine_with([RemoteLink("remote", server.address, "secret")], config), model)
    finally:
        server.stop()


def test_it_drafts_ahead(fitted):
    model = fitted("dense")
    engine = colocated(config_of(model.folder, max_sequences=1))
    outcomes = always_draft_ahead(engine)
    events = engine.generate(REQUESTS)
    assert tokens_of(events) == model.outputs and accepted_length(events) > 1.5
    assert outcomes.hit_rate > 0.5


def drafted_chain(config, reference, tokens):
    """The drafter's chain on transformers' features, with the log-probability of each draft."""
    features = reference.features_of(torch.tensor([tokens[:-1]]))[0]
    request = greedy_request(tokens[1:], features, parse_speculation(f"chain:{DEPTH}"))
    (reply,) = build_drafter(config, 1).draft([request])
    (tree,) = trees_of(reply.forest)
    return tree.tokens[1:], torch.tensor(tree.scores).diff().tolist()


@pytest.mark.parametrize("name", MODELS)
def test_on_a_new_text_its_scores_are_those_of_the_independent_pass(fitted, name):
    folder, reference, _ = fitted(name)
    tokens = random_prompt(9, 40)
    drafts, log_probs = drafted_chain(config_of(folder), reference, tokens)
    expected_drafts, expected_log_probs = reference.chain(tokens, DEPTH)
    assert drafts == expected_drafts and log_probs == pytest.approx(expected_log_probs, abs=2e-4)


@pytest.mark.parametrize("name", ["dense", "next"])
def test_it_drafts_in_bfloat16(fitted, name):
    """On a processor that has the C++ kernels, its weights are then rounded to int8."""
    folder, reference, outputs = fitted(name)
    text = REQUESTS[0].prompt + outputs["0"]
    drafts, _ = drafted_chain(config_of(folder, dtype="bfloat16"), reference, text[:12])
    assert drafts[0] == text[12]


@pytest.mark.parametrize("left_whole", [(), (r"re:mtp\.",)], ids=["packed", "left whole"])
def test_a_quantized_checkpoint_drafts_as_its_unpacked_twin(fitted, tmp_path, left_whole):
    folder, reference, _ = fitted("next")
    ignore = ("lm_head", r"re:.*gate$", *left_whole)
    weights = {"type": "int", "num_bits": 8, "strategy": "channel"}
    packed, twin = compressed(folder, tmp_path, weights, ignore=ignore)
    assert ("mtp.fc.weight_scale" in Checkpoint(str(packed)).files) == (not left_whole)
    tokens = random_prompt(9, 20)
    drafts, log_probs = drafted_chain(config_of(packed), reference, tokens)
    twin_drafts, twin_log_probs = drafted_chain(config_of(twin), reference, tokens)
    assert drafts == twin_drafts and log_probs == pytest.approx(twin_log_probs, abs=1e-3)


def test_a_drafter_opens_only_the_files_that_it_needs(fitted, tmp_path):
    folder = shutil.copytree(fitted("dense").folder, tmp_path / "model")
    embedding = "model.embed_tokens.weight"
    add_shard(folder, {embedding: Checkpoint(str(folder)).read(embedding)}, "embedding.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(f'{embedding}": "text', f'{embedding}": "embedding'))
    (folder / "text.safetensors").unlink()
    config = config_of(folder)
    config.head_checkpoint.files.require_finite()
    assert build_drafter(config, 1).expander.config.kind == "MTP layer"


def test_a_model_without_one_has_no_head_unless_one_is_asked_for(tmp_path):
    for folder in (qwen_model(tmp_path), TINY / "target"):
        assert config_of(folder).head_source is None
        with pytest.raises(ErneError, match=r"head is mtp, but .* has no MTP layer"):
            build_drafter(config_of(folder, "mtp"))


def test_what_does_not_fit_is_refused_by_name(fitted, tmp_path):
    folder, reference, _ = fitted("dense")
    with pytest.raises(ErneError, match="only head_window applies"):
        build_drafter(config_of(folder, head_overrides=HeadOverrides(taps=(1,))))
    assert config_of(folder, head_overrides=HeadOverrides(window=8)).head_config.window == 8

    tensors = reference.tensors(stacked_experts=False)
    copy = shutil.copytree(folder, tmp_path / "model")
    add_shard(copy, tensors | {"mtp.layers.1.input_layernorm.weight": torch.ones(32)})
    with pytest.raises(ErneError, match=r"unexpected tensor mtp\.layers\.1.*set head to none"):
        build_drafter(config_of(copy))
    del tensors["mtp.norm.weight"]
    add_shard(copy, tensors)
    with pytest.raises(ErneError, match=r"mtp\.norm\.weight is missing"):
        build_drafter(config_of(copy))
    assert config_of(copy, "none").head_source is None
