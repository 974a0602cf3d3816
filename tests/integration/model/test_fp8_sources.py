"""FP8 sources in each layout that they are released in."""

import json
import shutil

import gguf
import pytest
import torch

from quantmill.errors import QuantmillError
from quantmill.formats import blocks
from quantmill.methods.gguf_layout import GgufLayout
from quantmill.model import shards
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.llamacpp import converter, corrections
from quantmill.runtimes.transformers import whole_model
from support import quantized, tiny

LAYER = "model.layers.0.mlp.up_proj"
TILED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def exponent_bytes(scales):
    return (scales.log2() + 127).to(torch.uint8)


# Each has the last name of the scales, the tile of one, how they are stored, and the config's settings.
LAYOUTS = {
    "usual": ("weight_scale_inv", (128, 128), torch.clone, TILED),
    "named scale": ("scale", (128, 128), lambda scales: scales.to(torch.float8_e8m0fnu), TILED),
    "exponents": ("weight_scale_inv", (1, 32), exponent_bytes, TILED | {"weight_block_size": [1, 32]}),
    "by row": ("weight_scale", (1, 256), torch.flatten, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt": ("weight_scale", (256, 256), torch.squeeze, None),
}


def in_layout(source, name, tile, store, settings):
    """Quantize a model's square matrices with scales that are powers of two, and return their exact values."""
    exact = {}
    with tiny.edited_weights(source) as tensors:
        for key in [key for key in tensors if ".mlp." in key]:
            tiles = tensors[key].float().unflatten(0, (-1, tile[0])).unflatten(2, (-1, tile[1]))
            scales = (tiles.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            codes = (tiles / scales).to(torch.float8_e4m3fn)
            tensors[key], exact[key] = codes.view(256, 256), (codes.float() * scales).view(256, 256)
            tensors[key.replace("weight", name)] = store(scales[:, 0, :, 0]).contiguous()
            if settings is None:
                tensors[key.replace("weight", "input_scale")] = torch.tensor(0.1)
    if settings:
        tiny.edit_json(source / "config.json", quantization_config=settings)
    else:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    return exact


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_reader_gets_the_weights_that_were_quantized(engine, tmp_path, llama, layout):
    exact = in_layout(source := shutil.copytree(llama, tmp_path / "m"), *LAYOUTS[layout])
    checkpoint, model = Checkpoint(source), tiny.pinned(source)
    assert all(torch.equal(checkpoint.read(key), values) for key, values in exact.items())
    assert checkpoint.keys == Checkpoint(llama).keys and model.pin.shape.quantization == "fp8"
    assert bool(corrections.misread(model.pin)) == (layout != "usual")

    with converter.readable(model, "m", tmp_path / "m.gguf", []) as shown:
        converter.convert(engine, shown, tmp_path / "m.gguf")
    stored = next(t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if t.name == "blk.0.ffn_up.weight")
    assert torch.equal(torch.tensor(stored.data).view(torch.bfloat16).float(), exact[f"{LAYER}.weight"])
    if layout != "usual":
        assert torch.equal(whole_model.load(source).get_parameter(f"{LAYER}.weight").float(), exact[f"{LAYER}.weight"])
    assert "hf_quant_config.json" not in [path.name for path in shards.small_files(source)]


def test_every_tensor_of_the_gguf_is_found_among_the_parameters(engine, tmp_path, llama):
    """Real scales are no powers of two, so the converter rounds their products to bfloat16."""
    source = quantized.to_fp8(shutil.copytree(llama, tmp_path / "m"))
    model = StreamedModel(source, device="cpu")
    layout = GgufLayout.read(engine, model, tiny.convert(engine, source))
    with model.holding("model.layers.0"):
        names = [matrix.name for matrix in layout.matrices(0, model.parameters("model.layers.0"))]
    assert len(names) == 7 and all(name.startswith("blk.0.") for name in names)


@pytest.mark.parametrize("settings", [TILED, None])
def test_an_eight_bit_tensor_without_its_scale_is_refused(tmp_path, llama, settings):
    source = quantized.to_fp8(shutil.copytree(llama, tmp_path / "m"))
    with tiny.edited_weights(source) as tensors:
        tensors[f"{LAYER}.factor"] = tensors.pop(f"{LAYER}.weight_scale_inv")
    tiny.edit_json(source / "config.json", quantization_config=settings)
    message = rf"{LAYER}\.weight is stored in 8 bits, and has no scale"
    with pytest.raises(QuantmillError, match=message), converter.readable(tiny.pinned(source), "m", tmp_path / "g", []):
        pass


def test_other_formats_of_modelopt_are_refused(tmp_path, llama):
    in_layout(source := shutil.copytree(llama, tmp_path / "m"), *LAYOUTS["modelopt"])
    tiny.edit_json(source / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    with pytest.raises(QuantmillError, match="already quantized with ModelOpt's NVFP4"):
        tiny.pinned(source)


def test_pairs_of_fp4_values_and_short_tiles_are_unpacked():
    codes = torch.arange(128).view(2, 64) % 16
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
    scales = torch.tensor([[1.0, 2.0], [4.0, 0.5]])
    expected = quantized.FP4[codes] * scales.repeat_interleave(32, 1)
    assert torch.equal(blocks.unpack_fp8(pairs, exponent_bytes(scales), (128, 128)), expected)
    ones = torch.ones(3, 3).to(torch.float8_e4m3fn)
    assert blocks.unpack_fp8(ones, scales, (2, 2)).tolist() == [[1, 1, 2], [1, 1, 2], [4, 4, 0.5]]
    with pytest.raises(ValueError, match="do not tile"):
        blocks.unpack_fp8(ones, scales, (8, 8))
