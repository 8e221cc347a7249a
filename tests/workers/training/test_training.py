"""The trainer against the drafter, and a whole run that is killed and resumed."""

import signal
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from erne_cluster.cli.train import train
from erne_workers.assembly import build_drafter, local_engine
from erne_workers.device.backend import Backend
from erne_workers.errors import ConfigError
from erne_workers.heads.eagle import EagleConfig, default_taps
from erne_workers.models.layers import weights_of
from erne_workers.request import Request
from erne_workers.speculation.policy.cost_model import UNTIMED
from erne_workers.speculation.shape import TreeShape
from erne_workers.training import generation
from erne_workers.training.batches import Batch, Example
from erne_workers.training.eagle_student import EagleStudent
from erne_workers.training.export import export_head
from erne_workers.training.layouts import stored_head
from tests.support.engines import accepted_length, greedy_request, random_prompt, tiny_config
from tests.support.waiting import until

SMALL = {
    "tokens": 4000,
    "answer_tokens": 24,
    "shard_chats": 16,
    "batch_tokens": 256,
    "draft_vocab": 96,
    "unroll": 2,
    "dtype": "float32",
    "overrides": ["threads=1"],
}
QUESTIONS = [f"Why {letter}?" for letter in "abcdefghijklmnopqrst"]


@pytest.mark.parametrize("window", [6, 64])
@torch.no_grad()
def test_unrolled_logits_equal_the_drafters_at_every_level(tmp_path, window):
    """Through the saved file, so the folded tap scale and the vocabulary map are checked too."""
    torch.manual_seed(0)
    target = tiny_config().target
    levels = 4
    sizes = replace(target.sizes, rope={"rope_type": "default", "rope_theta": 1e3})
    student = EagleStudent(
        EagleConfig(target, sizes, default_taps(target), 64, window), torch.device("cpu"), 64
    )
    for weight in weights_of(student):
        weight.weight.data = (0.3 * torch.randn_like(weight.weight)).bfloat16().float()
    student.head.embedding.weight.data = tiny_config().checkpoint.read("model.embed_tokens.weight")
    student.head.token_ids = torch.arange(64) * 2
    student.tap_scale.copy_(2.0 ** torch.randint(-2, 2, (96,)))
    export_head(stored_head(student), tmp_path, card="")

    config = tiny_config(tmp_path)
    tokens = random_prompt(0, 13)
    states = torch.randn(13 + levels, 128)
    drafter = build_drafter(config, 1)
    seen = []
    logits = drafter.expander.head.lm_head.logits
    drafter.expander.head.lm_head.logits = lambda x: seen.append(logits(x)[0]) or logits(x)
    features = config.head_checkpoint.load_encoder(Backend())(list(states[:12, :96].split(32, 1)))
    start = max(0, 12 - window)
    request = greedy_request(tokens[start + 1 :], features[start:], TreeShape(levels + 1, levels, 1), start)
    chain = drafter.draft([request])[0].forest.tokens[1:].tolist()

    examples = [Example(tokens + chain, 12, states), Example(random_prompt(1, 30), 3, torch.randn(30, 128))]
    batch = Batch.of(examples, window, None, torch.device("cpu"))
    unrolled = student.unroll(batch, student.encode(batch.states), levels)
    for step, expected in zip(unrolled, seen, strict=True):
        torch.testing.assert_close(step.logits[0, 0], expected, atol=1e-4, rtol=1e-4)


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name != "overrides"]


def command(model, out, *flags):
    small = as_flags(SMALL)
    return ["-m", "erne_cluster", "train", str(model), "--out", str(out), *small, "--set=threads=1", *flags]


def accepted_with(model, head, texts=("Why is it so?", "What of it?", "Tell me more.")):
    engine = local_engine(tiny_config(head, model), UNTIMED)
    prompts = [[1, *text.encode(), 2, 1] for text in texts]
    return accepted_length(engine.generate(Request(str(p), p, 24, speculation="tree:8") for p in prompts))


def learnt_by_heart(model, out, temperatures=(0.0,), **settings):
    """Trains on a few questions, and returns the accepted length on them. A random model allows no more."""
    out.mkdir(exist_ok=True)
    prompts = out / "prompts.txt"
    prompts.write_text("\n".join(QUESTIONS))
    with mock.patch.object(generation, "_ANSWER_TEMPERATURES", temperatures):
        train(str(model), out, **SMALL | {"prompts": prompts, "epochs": 15, "learning_rate": 0.02} | settings)
    return accepted_with(model, out, QUESTIONS)


def test_a_killed_run_resumes_to_the_same_head(tmp_path, talking_model):
    whole = tmp_path / "whole"
    killed = tmp_path / "killed"
    longer = {"tokens": 16000, "epochs": 5, "learning_rate": 0.01}
    train(str(talking_model), whole, **SMALL | longer)
    run = [sys.executable, *command(talking_model, killed, *as_flags(longer))]
    process = subprocess.Popen(run, stdout=subprocess.DEVNULL)
    until((killed / "work/fit/state.pt").exists, 180)
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL and not (killed / "model.safetensors").exists()
    output = subprocess.run(run, capture_output=True, text=True, check=True).stdout
    assert "Resuming at step" in output and "held-out acceptance" in output
    assert " left\n" in output
    torch.testing.assert_close(
        load_file(killed / "model.safetensors"), load_file(whole / "model.safetensors")
    )
    assert accepted_with(talking_model, killed) > accepted_with(talking_model, "eagle3") + 0.3

    with pytest.raises(ConfigError, match="answer_tokens 24, not 224"):
        train(str(talking_model), whole, answer_tokens=224)
