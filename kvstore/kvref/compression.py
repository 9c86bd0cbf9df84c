"""Two-bit gradient compression: each element travels as +T, -T or 0, and what is held back travels later."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvref import arguments, arrays, dtypes
from kvref.arrays import Dense
from kvref.errors import ArgumentError

_SHIFTS = np.array([0, 2, 4, 6], np.uint8)


class Compressor:
    """Quantizes the gradients of several senders, and keeps each one's residual."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        if not isinstance(params, Mapping) or "type" not in params:
            raise ArgumentError(f"Compression takes a dict such as {{'type': '2bit'}}, not {params!r:.60}.")
        for name in params:
            if name not in ("type", "threshold"):
                raise ArgumentError(f"Unknown compression parameter {name!r:.60}; there are type and threshold.")
        arguments.choice("compression type", params["type"], ("2bit",))
        self.threshold = arguments.positive("threshold", params.get("threshold", 0.5))
        self.residuals: dict[Hashable, Dense] = {}

    def compress(self, sender: Hashable, grad: Dense) -> Dense:
        """Give what `sender` transmits for this gradient: a new array on its device, in the widened type."""
        device, wide = arrays.device_of(grad), dtypes.widened(grad.dtype)
        owed = grad.astype(wide, copy=False)
        if sender in self.residuals:
            owed = owed + arrays.moved(self.residuals[sender], device)
        sent = arrays.as_dense(quantize(owed, self.threshold))
        self.residuals[sender] = arrays.as_dense(owed - sent)
        return sent


def quantize(owed: Any, threshold: float) -> Any:
    return ((owed >= threshold).astype(owed.dtype) - (owed <= -threshold).astype(owed.dtype)) * threshold


def pack(sent: NDArray[Any]) -> NDArray[np.uint8]:
    """Encode quantized elements four to a byte."""
    codes = np.zeros(-(-sent.size // 4) * 4, np.uint8)
    codes[: sent.size] = (sent > 0).reshape(-1) + 2 * (sent < 0).reshape(-1).astype(np.uint8)
    packed: NDArray[np.uint8] = np.bitwise_or.reduce(codes.reshape(-1, 4) << _SHIFTS, axis=1)
    return packed


def unpack(packed: NDArray[np.uint8], size: int, threshold: float, dtype: dtypes.DType) -> NDArray[Any]:
    """Undo `pack`, into a flat array of `size` elements."""
    if len(packed) != -(-size // 4):
        raise ArgumentError(f"{size} compressed elements take {-(-size // 4)} bytes, not {len(packed)}.")
    codes = (packed[:, None] >> _SHIFTS).reshape(-1)[:size] & 3
    levels: NDArray[Any] = np.array([0, threshold, -threshold, 0], dtype)[codes]
    return levels
