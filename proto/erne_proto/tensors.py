"""Internal: tensors on the wire, as raw bytes. Nothing here can run code."""

import math
from dataclasses import dataclass

from erne_proto import drafting_pb2

ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MAX_DIMENSIONS = 4


class CodecError(ValueError):
    pass


@dataclass(frozen=True)
class RawTensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_SIZES:
            raise CodecError(f"tensor dtype {self.dtype[:20]!r} is not one of {', '.join(ITEM_SIZES)}")
        if len(self.shape) > _MAX_DIMENSIONS or math.prod(max(1, size) for size in self.shape) >= 2**40:
            raise CodecError(f"tensor shape {list(self.shape[:8])} is too large")
        if len(self.data) != (size := math.prod(self.shape) * ITEM_SIZES[self.dtype]):
            raise CodecError(
                f"a {self.dtype} tensor {list(self.shape)} takes {size} bytes, not {len(self.data)}"
            )

    def to_message(self) -> drafting_pb2.Tensor:
        return drafting_pb2.Tensor(dtype=self.dtype, shape=self.shape, data=self.data)

    @staticmethod
    def from_message(message: drafting_pb2.Tensor) -> "RawTensor":
        return RawTensor(message.dtype, tuple(message.shape), message.data)
