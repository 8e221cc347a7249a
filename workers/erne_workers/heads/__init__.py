"""The heads that ship with Erne."""

from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BUNDLED = {DEFAULT_MODEL: Path(__file__).parent / "smollm2-135m-eagle3"}


def bundled_head(model: str) -> str | None:
    return str(_BUNDLED[model]) if model in _BUNDLED else None
