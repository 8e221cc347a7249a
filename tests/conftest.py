import contextlib
import functools

import pytest
import torch

pytest.register_assert_rewrite("tests.support")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def patient_verifier(monkeypatch):
    """No drafter is late within a minute. For tests of what crosses a real wire, whatever the machine's load.

    A full garbage collection of pytest's process alone can outlast a verifier's own timeouts.
    """
    monkeypatch.setattr("erne_workers.proposers.pool.Peer.timeout", lambda peer, at_least: 60.0)


@pytest.fixture(scope="session")
def talking_model(tmp_path_factory):
    """The tiny target, with a tokenizer."""
    from tests.support.checkpoints import tiny_with_tokenizer

    return tiny_with_tokenizer(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def shared_adapter(tmp_path_factory):
    """A LoRA adapter for two of SmolLM2's layers."""
    from erne_workers.heads import DEFAULT_MODEL
    from tests.support.adapters import write_adapter

    modules = ["q_proj", "v_proj", "up_proj", "down_proj"]
    folder = tmp_path_factory.mktemp("adapter")
    return write_adapter(DEFAULT_MODEL, folder, std=0.15, target_modules=modules, layers_to_transform=[9, 20])


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, shared_adapter):
    """SmolLM2 in float32, with a remote drafter, an adapter and an API key. test_apis_tools.py ends it."""
    from tests.support.server import Server

    flags = (
        "--dtype=float32",
        "--max-model-len=2048",
        "--set=object_store_bytes=500000",
        "--set=max_sequences=32",
        "--set=max_queue=8",
        f"--lora=tuned={shared_adapter}",
    )
    with Server(tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    """Gives the APIs over a model of some family that says what it is told to; one for each setting."""
    from tests.support.stage import Stage, write_model

    folder = functools.cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda family="qwen", **settings: stack.enter_context(Stage(folder(family), **settings))
        )
