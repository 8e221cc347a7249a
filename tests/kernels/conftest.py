import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _triton():
    pytest.importorskip("triton")
    if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("without a GPU, this needs TRITON_INTERPRET=1: run make test-kernels")
