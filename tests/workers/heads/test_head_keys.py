"""Each key of a head's config is followed, known to be harmless, or refused by name."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from erne_workers.errors import CheckpointError
from erne_workers.speculation.shape import TreeShape
from tests.support.checkpoints import read_head, write_head
from tests.support.engines import TINY, tiny_config
from tests.support.oracle import oracle
from tests.workers.heads.test_heads import draft, variant

EXPECTED = json.loads((TINY / "expected-blocks.json").read_text())
TOKENS = EXPECTED["tokens"]
LENGTH = 30
DRAFTS = 7
CLOSE = {"atol": 2e-4, "rtol": 0}


def greedy_block(config):
    """The tokens that Erne drafts after LENGTH tokens, and each one's log-probability or log-confidence."""
    (chain,) = draft(config, [LENGTH], TreeShape(DRAFTS + 1, DRAFTS, 1), TOKENS).values()
    return chain.tokens[1:], torch.tensor(chain.scores).diff()


def in_layout(folder, architecture, dflash_config, renames):
    """DeepSpec's DSpark head, as another trainer would have saved it."""
    config, tensors = read_head(TINY / "dspark")
    for key in ("enable_confidence_head", "confidence_head_with_markov", "num_anchors"):
        del config[key]
    nested = ("mask_token_id", "target_layer_ids", "markov_rank", "markov_head_type")
    config["dflash_config"] = {key: config.pop(key) for key in nested} | dflash_config
    config["architectures"] = [architecture]
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tiny_config(write_head(folder, config, tensors))


SPECFORGE = {"attention_mode": "gqa", "confidence_head_alpha": 1.0, "confidence_head_with_markov": True}
DSPARK_LAYOUTS = {
    "SpecForge": ("DSparkDraftModel", SPECFORGE | {"projector_type": "dspark"}, {}),
    "early SpecForge": (
        "DSparkDraftModel",
        SPECFORGE,
        {"markov_head": "logit_head.markov_head", "confidence_head": "logit_head.confidence_head"},
    ),
    "ModelOpt": (
        "DFlashDraftModel",
        {"projector_type": "dspark", "shift_label": True, "use_confidence_head": True},
        {"markov_head.": "", "confidence_head.proj": "confidence_proj"},
    ),
}


@pytest.mark.parametrize("layout", DSPARK_LAYOUTS)
def test_every_trainers_dspark_drafts_like_the_authors(tmp_path, layout):
    tokens, log_confidences = greedy_block(in_layout(tmp_path, *DSPARK_LAYOUTS[layout]))
    expected = EXPECTED["blocks"]["dspark"][str(LENGTH)]
    assert tokens == expected["chain"]
    torch.testing.assert_close(log_confidences.exp(), torch.tensor(expected["confidence"]), **CLOSE)


@pytest.mark.parametrize(
    ("base", "changes", "drafts"),
    [("dflash", {}, 7), ("dflash", {"shift_label": True}, 8), ("dspark", {"shift_label": False}, 6)],
)
def test_shift_label_says_whether_the_anchor_drafts(tmp_path, base, changes, drafts):
    assert variant(tmp_path, changes, base=base).head_config.drafts == drafts


@torch.no_grad()
def reference_block(windows=(None, None), causal=(False, False), interleaved=False):
    """The greedy tokens and log-probabilities of the tiny DFlash head, with dense masks and no cache."""
    config, tensors = read_head(TINY / "dflash")
    weights = {name.removesuffix(".weight"): tensor.float() for name, tensor in tensors.items()}
    target = oracle(TINY / "target")
    head_dim = config["head_dim"]
    positions = torch.arange(LENGTH + DRAFTS)
    block_positions = positions[LENGTH - 1 :]

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[name], config["rms_norm_eps"])

    def heads(x, name):
        return (x @ weights[name].T).view(len(x), -1, head_dim).transpose(0, 1)

    def rotate(x, at):
        frequencies = config["rope_parameters"]["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        turned = torch.complex(*pairs) * torch.exp(1j * at[:, None] * frequencies)
        return torch.view_as_real(turned).flatten(-2)

    states = target(torch.tensor([TOKENS[: LENGTH - 1]]), output_hidden_states=True).hidden_states
    taps = [states[layer + 1][0] for layer in config["dflash_config"]["target_layer_ids"]]
    context = norm(torch.cat(taps, dim=1) @ weights["fc"].T, "hidden_norm")
    block = [TOKENS[LENGTH - 1]] + [config["dflash_config"]["mask_token_id"]] * DRAFTS
    x = target.model.embed_tokens(torch.tensor(block))
    distances = block_positions[:, None] - positions
    for index, (window, is_causal) in enumerate(zip(windows, causal)):
        layer = f"layers.{index}"
        attention = f"{layer}.self_attn"
        visible = distances < (window or len(positions))
        if is_causal:
            visible &= distances >= 0
        normed = norm(x, f"{layer}.input_layernorm")
        inputs = torch.cat([context, normed])
        queries = rotate(norm(heads(normed, f"{attention}.q_proj"), f"{attention}.q_norm"), block_positions)
        keys = rotate(norm(heads(inputs, f"{attention}.k_proj"), f"{attention}.k_norm"), positions)
        values = heads(inputs, f"{attention}.v_proj")
        attended = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        x = x + attended.transpose(0, 1).flatten(1) @ weights[f"{attention}.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up, down = (weights[f"{layer}.mlp.{name}_proj"] for name in ("gate", "up", "down"))
        x = x + (F.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
    best = target.lm_head(norm(x, "norm"))[1:].log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values


def test_the_reference_gives_the_authors_drafts():
    tokens, logprobs = reference_block()
    expected = EXPECTED["blocks"]["dflash"][str(LENGTH)]
    assert tokens == expected["chain"]
    torch.testing.assert_close(logprobs, torch.tensor(expected["top_logprobs"])[:, 0], **CLOSE)


def nested(**keys):
    return {"dflash_config": read_head(TINY / "dflash")[0]["dflash_config"] | keys}


MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 10}
BOTH = (True, True)
# A config's changes, and what they mean to vLLM and to the trainers that write them.
ATTENTION_CASES = {
    "causal": (nested(causal=True), {"causal": BOTH}),
    "is_causal": ({"is_causal": True}, {"causal": BOTH}),
    "use_swa": (nested(use_swa=True, swa_window_size=10, causal=False), {"windows": (10, 10)}),
    "use_swa with a top-level window": (
        nested(use_swa=True) | {"sliding_window": 12, "layer_types": None},
        {"windows": (12, 12)},
    ),
    "a sliding layer": (MIXED, {"windows": (10, None), "causal": (True, False)}),
    "a sliding layer, not causal": (MIXED | nested(causal=False), {"windows": (10, None)}),
    "a sliding layer, all causal": (MIXED | nested(causal=True), {"windows": (10, None), "causal": BOTH}),
    "max_window_layers": (
        {"layer_types": None, "use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1},
        {"windows": (None, 10), "causal": (False, True)},
    ),
    "is_neox_style": ({"is_neox_style": False}, {"interleaved": True}),
}


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_a_block_heads_attention_follows_its_config(tmp_path, case):
    changes, meaning = ATTENTION_CASES[case]
    tokens, logprobs = greedy_block(variant(tmp_path, changes, base="dflash"))
    expected_tokens, expected_logprobs = reference_block(**meaning)
    assert not torch.allclose(expected_logprobs, reference_block()[1], atol=1e-2)
    assert tokens == expected_tokens
    torch.testing.assert_close(logprobs, expected_logprobs, **CLOSE)


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ("eagle3", {"scale_embedding": 12}, "has 'scale_embedding', which Erne does not follow"),
        ("eagle3", {"eagle_config": {"gated_fc": False}}, "has 'gated_fc'"),
        ("eagle3", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "'rope_scaling.llama_4_scaling_beta'"),
        ("eagle3", {"target_layer_ids": [1, 3, 4]}, "has 'target_layer_ids'"),
        ("eagle3", {"is_neox_style": False}, "is_neox_style False is not supported"),
        ("eagle3", {"speculators_model_type": "peagle"}, "speculators_model_type 'peagle'"),
        ("eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm True"),
        ("eagle3", {"norm_before_residual": "false"}, "norm_before_residual must be true or false"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": "2,4,5"}, "must be a list of integers"),
        ("eagle3", {"eagle_config": [1]}, "eagle_config must be an object"),
        ("eagle3", {"erne_format_version": 2}, "newer Erne: its erne_format_version is 2"),
        ("eagle3", {"erne_format_version": "1"}, "erne_format_version is '1', not a positive integer"),
        ("eagle2", {"use_aux_hidden_state": True}, "use_aux_hidden_state True"),
        ("dflash", nested(conv_kernel_size=2), "has 'conv_kernel_size'"),
        ("dflash", nested(attention_value_scale=0.6), "attention_value_scale 0.6"),
        ("dflash", nested(attention_sink_bias=True), "attention_sink_bias True"),
        ("dflash", nested(projector_type="domino"), "projector_type 'domino'"),
        ("dflash", nested(use_swa=True), "lacks sliding_window"),
        ("dflash", {"erne_format_version": 2}, "newer Erne"),
        ("dspark-speculators", {"shift_label": False}, "sample_from_anchor and shift_label contradict"),
    ],
)
def test_a_key_that_is_not_followed_is_refused_by_name(tmp_path, base, changes, message):
    with pytest.raises(CheckpointError, match=message):
        variant(tmp_path, changes, base=base).head_config  # noqa: B018


@pytest.mark.parametrize("config_class", ["Gemma4AssistantConfig", "Gemma4UnifiedAssistantConfig"])
def test_a_gemma_4_assistant_is_refused_as_such(tmp_path, config_class):
    keys = {"model_type": getattr(transformers, config_class).model_type}
    write_head(tmp_path, keys, {"pre_projection.weight": torch.zeros(2, 2)})
    with pytest.raises(CheckpointError, match="is a Gemma 4 assistant"):
        _ = tiny_config(tmp_path).head_checkpoint


def test_a_mask_embedding_in_a_file_of_its_own_is_refused(tmp_path):
    config = variant(tmp_path, base="dflash")
    torch.save(torch.ones(32), tmp_path / "mask_embedding.pt")
    with pytest.raises(CheckpointError, match=r"mask_embedding\.pt is not supported"):
        config.head_config  # noqa: B018


HARMLESS = {
    "_name_or_path": "somewhere",
    "attention_dropout": 0.1,
    "image_token_id": 5,
    "trainer_version": "1.0",
    "max_sequence_length": 2048,
    "num_beams": 1,
    "switch_of_a_later_release": None,
    "eagle_config": {
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
        "next_layer_regular": True,
        "parallel_draft_step": 1,
        "parallel_draft_heads_num_layers": 1,
    },
}


def test_harmless_keys_change_nothing(tmp_path):
    assert variant(tmp_path, HARMLESS).head_config == tiny_config().head_config


def test_a_key_that_was_copied_from_the_targets_config_is_harmless(tmp_path):
    config, tensors = read_head(TINY / "target")
    target = write_head(tmp_path / "target", config | {"tuned_by": "us"}, tensors)
    copied = variant(tmp_path / "copied", {"tuned_by": "us"}).head
    assert tiny_config(copied, target).head_config == tiny_config().head_config
    changed = variant(tmp_path / "changed", {"tuned_by": "them"}).head
    with pytest.raises(CheckpointError, match="has 'tuned_by'"):
        tiny_config(changed, target).head_config  # noqa: B018
