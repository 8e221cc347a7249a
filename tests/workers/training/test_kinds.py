"""Training heads other than EAGLE-3: each as a student against itself as a drafter, and new DSpark heads."""

import re

import pytest
import torch

from erne_workers.speculation.shape import TreeShape
from erne_workers.training.batches import Batch, Example
from erne_workers.training.export import export_head
from erne_workers.training.layouts import stored_head
from erne_workers.training.start import StartingHead, StudentFactory
from erne_workers.training.teachers import TargetTeacher, TextTeacher
from tests.support.checkpoints import read_head, write_head
from tests.support.engines import TINY, random_prompt, tiny_config
from tests.support.oracle import oracle
from tests.workers.heads.test_head_keys import ATTENTION_CASES, DSPARK_LAYOUTS, in_layout
from tests.workers.heads.test_heads import TOKENS, draft, variant
from tests.workers.training.test_training import QUESTIONS, accepted_with, learnt_by_heart

CPU = torch.device("cpu")
LENGTH = 25
DEPTH = 7
GEMMA = {
    "hidden_act": "gelu_pytorch_tanh",
    "input_embedding_scale": 3.0,
    "output_multiplier": 0.5,
    "final_logit_softcapping": 4.0,
}
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}


def changed(base, changes=()):
    return lambda folder: variant(folder, changes, base=base)


def speculators_with_window(folder):
    layer_config = read_head(TINY / "dspark-speculators")[0]["transformer_layer_config"] | SLIDING
    changes = {"transformer_layer_config": layer_config, "sliding_window_non_causal": True}
    return variant(folder, changes, base="dspark-speculators")


HEADS = {
    "EAGLE-2": changed("eagle2"),
    "DFlash": changed("dflash"),
    "DFlash for Gemma": changed("dflash", GEMMA),
    "DSpark": changed("dspark"),
    "DSpark that sees few positions": changed("dspark", {"draft_window": 9}),
    "DSpark with a window shorter than its block": changed("dspark", SLIDING),
    "speculators' DSpark with a window": speculators_with_window,
    "ModelOpt's DSpark": lambda folder: in_layout(folder, *DSPARK_LAYOUTS["ModelOpt"]),
    **{case: changed("dflash", ATTENTION_CASES[case][0]) for case in ("causal", "use_swa", "is_neox_style")},
}


def student_of(config):
    start = StartingHead.of(config)
    return StudentFactory(config, CPU, torch.float32, 64).copy_of(start), start


@torch.no_grad()
def example_of(tokens, prompt_length, taps):
    layers = oracle(TINY / "target")(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return Example(tokens, prompt_length, torch.cat([layers[tap][0] for tap in (*taps, -1)], dim=1))


def chain_of(config):
    """The drafter's greedy chain, and each draft's score less its parent's."""
    tree = draft(config, [LENGTH], TreeShape(DEPTH + 1, DEPTH, 1))[str(LENGTH)]
    return tree.tokens[1:], torch.tensor(tree.scores).diff()


@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_a_student_drafts_as_its_head_does_and_so_does_the_head_that_it_writes(tmp_path, head):
    config = HEADS[head](tmp_path / "start")
    keys, tensors = read_head(tmp_path / "start")
    write_head(tmp_path / "start", keys, {name: tensor.bfloat16() for name, tensor in tensors.items()})
    tokens, scores = chain_of(config)

    student, start = student_of(config)
    taps = student.config.taps
    examples = [
        example_of(TOKENS[:LENGTH] + tokens, LENGTH - 1, taps),
        example_of(random_prompt(1, 40), 3, taps),
    ]
    batch = Batch.of(examples, 64, None, CPU)
    levels = list(student.unroll(batch, student.encode(batch.states), DEPTH))
    for drafts, token, score in zip(levels, tokens, scores, strict=True):
        found_score, found_token = drafts.logits[0, 0].log_softmax(-1).max(-1)
        if drafts.confidence is not None:
            found_score = drafts.confidence[0, 0].sigmoid().log()
        assert found_token == token
        assert found_score.item() == pytest.approx(score.item(), abs=2e-4)

    export_head(stored_head(student, start), tmp_path / "out", card="")
    written_tokens, written_scores = chain_of(tiny_config(tmp_path / "out"))
    assert written_tokens == tokens
    torch.testing.assert_close(written_scores, scores, atol=2e-4, rtol=0)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_targets_own_logits_are_always_accepted(cap):
    """With prompts of different lengths, each position must still get its own distribution."""
    model = oracle(TINY / "target")
    examples = [example_of(random_prompt(0, 20), 12, ()), example_of(random_prompt(1, 20), 3, ())]
    batch = Batch.of(examples, 64, None, CPU)
    positions = batch.roots[:, :8] + 1
    with torch.no_grad():
        logits = model(batch.tokens).logits[[[0], [1]], positions]
    if cap:
        logits = cap * torch.tanh(logits / cap)
    teacher = TargetTeacher(batch, batch.states, model.lm_head.weight.data, logit_cap=cap)
    torch.testing.assert_close(teacher.acceptance(logits, positions), torch.ones(2, 8))
    assert teacher.choices(positions).equal(logits.argmax(-1))


def test_a_text_teaches_only_the_tokens_that_can_be_drafted():
    batch = Batch.of([Example([9, 9, 4, 5, 6], 1, torch.zeros(5, 0))], 64, None, CPU)
    teacher = TextTeacher(batch, token_ids=torch.tensor([6, 4]))
    drafted = torch.tensor([[[0.25, 0.75]] * 3])
    positions = torch.tensor([[1, 2, 3]])
    losses = teacher.losses(drafted.log(), positions)
    torch.testing.assert_close(losses, -torch.tensor([[0.75, 1.0, 0.25]]).log())
    assert teacher.acceptance(drafted.log(), positions).tolist() == [[1, 0, 0]]
    assert teacher.ends.tolist() == [[4]]


@pytest.mark.parametrize(("draft_vocab", "dtype"), [(None, "float32"), (96, "bfloat16")])
def test_a_new_dspark_head_drafts_well(tmp_path, talking_model, draft_vocab, dtype):
    settings = {"kind": "dspark", "unroll": 3, "draft_vocab": draft_vocab, "dtype": dtype}
    assert learnt_by_heart(talking_model, tmp_path, **settings) > 1.5

    keys, tensors = read_head(tmp_path)
    assert (keys["architectures"], keys["model_type"]) == (["Qwen3DSparkModel"], "qwen3")
    assert keys["target_layer_ids"] == [1, 2, 3, 4, 5]
    # The stored head was saved by the authors' code.
    authors_keys, authors_tensors = read_head(TINY / "dspark")
    assert tensors.keys() - authors_tensors.keys() == ({"d2t", "t2d"} if draft_vocab else set())
    assert authors_tensors.keys() <= tensors.keys()
    assert {
        key for key in authors_keys if re.search("markov|confidence|anchors|mask|block", key)
    } <= keys.keys()


@pytest.mark.parametrize("head", ["eagle2", "dflash"])
def test_going_on_improves_a_head_and_keeps_its_layout(tmp_path, talking_model, head):
    settings = {"from_head": str(TINY / head), "unroll": None, "draft_vocab": None}
    before = accepted_with(talking_model, head, QUESTIONS)
    assert learnt_by_heart(talking_model, tmp_path, **settings) > before + 0.3
    keys, tensors = read_head(tmp_path)
    start_keys, start_tensors = read_head(TINY / head)
    assert keys["architectures"] == start_keys["architectures"] and tensors.keys() == start_tensors.keys()
