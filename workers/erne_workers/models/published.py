"""The sizes of the production models, for planning and testing without their weights."""

from dataclasses import replace

from erne_workers.models.config import LayerSizes, TargetConfig
from erne_workers.models.head import HeadConfig, default_taps

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

LLAMA_8B = TargetConfig(LayerSizes(4096, 14336, 32, 8, 128, 1e-5, _LLAMA3_ROPE, 131072), 32, 128256)
LLAMA_70B = TargetConfig(LayerSizes(8192, 28672, 64, 8, 128, 1e-5, _LLAMA3_ROPE, 131072), 80, 128256)

HEAD_8B = HeadConfig(LLAMA_8B, replace(LLAMA_8B.sizes, rope=_PLAIN_ROPE), default_taps(LLAMA_8B), 32000, 2048)
HEAD_70B = HeadConfig(
    LLAMA_70B,
    LayerSizes(6144, 16384, 48, 8, 128, 1e-5, _PLAIN_ROPE, 2048),
    default_taps(LLAMA_70B),
    draft_vocab_size=32000,
    window=2048,
    own_embedding=True,
)

TARGETS = {"meta-llama/Llama-3.3-70B-Instruct": LLAMA_70B, "meta-llama/Llama-3.1-8B-Instruct": LLAMA_8B}
HEADS = {"yuhuili/EAGLE3-LLaMA3.3-Instruct-70B": HEAD_70B, "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B": HEAD_8B}
