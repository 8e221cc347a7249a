import pytest
import torch

pytest.register_assert_rewrite("tests.support")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def talking_model(tmp_path_factory):
    """The tiny target, with a tokenizer."""
    from tests.support.checkpoints import tiny_with_tokenizer

    return tiny_with_tokenizer(tmp_path_factory.mktemp("models") / "tiny")
