"""The rows of a stored tensor take a gain through their blocks' float16 scales, and no code changes."""

import torch
from torch import Tensor

# A block of each type has its float16 scales in this range of bytes. IQ1_M spreads its one scale over nibbles.
_SCALE_BYTES = dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(4)) | {
    "Q2_K": slice(-4, None),
    "Q3_K": slice(-2, None),
    "Q6_K": slice(-2, None),
    "IQ1_M": slice(-8, None),
}
_LARGEST_HALF = 65504.0


def rescaled(kind: str, blocks: Tensor, gains: Tensor) -> Tensor:
    """Return quantized rows, which are uint8 [rows, blocks, bytes], that decode to the old ones times `gains`."""

    def times_gains(halves: Tensor) -> Tensor:
        scaled = halves.view(torch.float16).float() * gains[:, None, None]
        return scaled.clamp_(-_LARGEST_HALF, _LARGEST_HALF).half().view(torch.int16)

    place, blocks = _SCALE_BYTES.get(kind, slice(2)), blocks.clone()
    words = blocks[:, :, place].contiguous().view(torch.int16)
    if kind == "IQ1_M":
        shifts = torch.arange(0, 16, 4, dtype=torch.int16)
        scale = times_gains(((words >> 12 & 15) << shifts).sum(2, keepdim=True).short())
        words = words & 0xFFF | scale >> shifts << 12
    else:
        words = times_gains(words)
    blocks[:, :, place] = words.view(torch.uint8)
    return blocks
