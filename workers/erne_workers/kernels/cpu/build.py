"""Compiles library.cpp once per machine, and loads it."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent
INSTRUCTIONS = ("avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512_bf16")
FLAGS = [
    *("-O3", "-std=c++17", "-shared", "-fPIC", "-pthread", "-mfma", "-fno-strict-aliasing"),
    *(f"-m{name.replace('_', '')}" for name in INSTRUCTIONS),
]
# Pointers, then integers, then doubles.
SIGNATURES = {
    "set_threads": (0, 1, 0),
    "linear": (3, 4, 0),
    "norm": (4, 2, 1),
    "write_kv": (6, 5, 0),
    "move_kv": (3, 5, 0),
    "attend": (8, 6, 0),
    "noise": (3, 2, 0),
    "gumbel_max": (5, 2, 0),
    "top_log_probs": (3, 3, 0),
}


class BuildError(RuntimeError):
    pass


@cache
def processor_has_bfloat16() -> bool:
    if platform.system() != "Linux":
        return False
    return set(INSTRUCTIONS) <= set(Path("/proc/cpuinfo").read_text().split())


def _compile(library: Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # other processes may be building too
        built = Path(folder) / library.name
        command = [compiler, *FLAGS, str(SOURCES / "library.cpp"), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise BuildError(f"{compiler} failed: {result.stderr.strip()[:500]}")
        built.replace(library)


@cache
def load_library() -> ctypes.CDLL:
    if not processor_has_bfloat16():
        raise BuildError("they need Linux and a processor with AVX-512 BF16")
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))
    digest = hashlib.sha256(b"".join([*map(Path.read_bytes, sources), *map(str.encode, FLAGS)])).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "erne" / f"cpu-{digest[:16]}.so"
    try:
        if not path.exists():
            _compile(path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"building them needs a C++ compiler and a writable cache: {error}") from None
    for name, (pointers, integers, doubles) in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = (
            [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_double] * doubles
        )
        function.restype = None
    return library
