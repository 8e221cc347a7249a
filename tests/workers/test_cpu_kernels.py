import logging

import pytest
import torch

from erne_workers.kernels.cpu import build
from erne_workers.runtime.device import choose_backend
from erne_workers.selftest.kernel_checks import TOLERANCES, check_attention, check_dense, check_sampling

native = pytest.mark.skipif(not build.processor_has_bfloat16(), reason="needs AVX-512 BF16")
TOLERANCE = TOLERANCES[torch.bfloat16]


@pytest.fixture
def backend():
    backend = choose_backend("cpu", "bfloat16", 64, threads=3)
    assert backend.kernels.name == "avx512-bf16"
    return backend


@native
@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 128), (7, 1, 64), (16, 2, 128), (2, 1, 256)])
def test_attention(backend, heads):
    assert max(check_attention(backend, *heads, seed) for seed in range(5)) < TOLERANCE


@native
@pytest.mark.parametrize("sizes", [(1, 2, 1), (7, 50, 17), (9, 64, 16), (17, 576, 100), (400, 96, 33)])
def test_dense(backend, sizes):
    assert {name: error for name, error in check_dense(backend, *sizes) if error > TOLERANCE} == {}


@native
@pytest.mark.parametrize("width", [11, 4096, 49153])
def test_sampling(backend, width):
    assert {name: error for name, error in check_sampling(backend, width) if error > 1e-5} == {}


@pytest.mark.parametrize("missing", ["compiler", "instructions"])
def test_without_them_the_reference_runs(monkeypatch, tmp_path, caplog, missing):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "processor_has_bfloat16", lambda: missing == "compiler")
    build.load_library.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert choose_backend("cpu", "bfloat16", 64).kernels.name == "reference"
    assert ("C++ compiler" if missing == "compiler" else "AVX-512") in caplog.text
