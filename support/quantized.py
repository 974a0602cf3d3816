"""This module makes tiny models that are released already quantized."""

import torch

from support import tiny

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def gpt_oss(target, tokenizer, width=192):
    """Make a gpt-oss in MXFP4 whose rows, like the real one's, divide into no block of 128 or 256."""
    shape = {"hidden_size": width, "intermediate_size": width, "num_local_experts": 4, "num_experts_per_tok": 2}
    source = tiny.model(target, tokenizer, "gpt_oss", **shape, sliding_window=32, max_position_embeddings=131072)
    with tiny.edited_weights(source) as tensors:
        for key in [key for key in tensors if "experts" in key and key.endswith("_proj")]:
            groups = tensors.pop(key).float().mT.unflatten(2, (-1, 32))
            exponents = (groups.abs().amax(3) / 6).log2().ceil()
            codes = ((groups / 2 ** exponents[..., None])[..., None] - FP4).abs().argmin(4).to(torch.uint8)
            tensors[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
            tensors[f"{key}_scales"] = (exponents + 127).to(torch.uint8).contiguous()
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    return source


def to_fp8(source):
    with tiny.edited_weights(source) as tensors:
        for key in [key for key in tensors if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
            tiles = tensors[key].float().unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
            scales = tiles.abs().amax((1, 3), keepdim=True) / 448
            tensors[key] = (tiles / scales).to(torch.float8_e4m3fn).view(tensors[key].shape)
            tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    tiny.edit_json(source / "config.json", quantization_config=settings)
    return source
