"""`erne train` in two processes."""

import json
import random
import socket
import subprocess
import sys

from erne_workers.request import Request
from tests.support.checkpoints import tiny_with_tokenizer
from tests.support.engines import accepted_length, tiny_engine
from tests.support.waiting import until

QUESTIONS = random.Random(0).sample([f"What is {n} and {n * n}?" for n in range(1000)], 360)
SEEN = QUESTIONS[:320]
UNSEEN = QUESTIONS[320:]
FLAGS = [
    "--chat-template=<s>{{ messages[0].content }}</s><s>",
    "--answer-tokens=24",
    "--shard-chats=64",
    "--epochs=10",
    "--batch-tokens=256",
    "--draft-vocab=96",
    "--unroll=2",
    "--dtype=float32",
]


def accepted_with(model, head):
    requests = [Request(text, [1, *text.encode(), 2, 1], 24, speculation="tree:8") for text in UNSEEN]
    return accepted_length(tiny_engine(head, model=model).generate(requests))


def in_two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return [sys.executable, "-m", *launch, "-m", *arguments]


def test_two_processes_resume_and_train_a_head_that_drafts_for_prompts_it_never_saw(tmp_path):
    model = tiny_with_tokenizer(tmp_path / "model", template=None)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"turns": [text]}) + "\n" for text in SEEN))
    head = tmp_path / "head"
    train = "erne_cluster", "train", model, f"--out={head}", f"--prompts={prompts}", *FLAGS

    with subprocess.Popen(in_two_processes(*train)) as launcher:
        try:
            until((head / "work/fit/state.pt").exists, 300)
        finally:
            launcher.terminate()
    assert not (head / "model.safetensors").exists()

    output = subprocess.check_output(in_two_processes(*train), text=True)
    assert "Resuming at step" in output
    assert json.loads((head / "work/fit/recipe.json").read_text())["processes"] == 2
    assert len(list((head / "work/corpus").glob("shard-*"))) == 5
    assert accepted_with(model, head) > accepted_with(model, "eagle3") + 0.3
