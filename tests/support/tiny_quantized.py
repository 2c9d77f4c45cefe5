"""Writers for AWQ, GPTQ and compressed-tensors, from their specifications.

From a matrix, each gives the values that result, and the tensors to store by their last word.
"""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.helpers import edit_json

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word


def words(codes, bits):
    """Packs each row, lowest bit first."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view(np.int32))


def round_groups(weight, bits, size, symmetric, reordered=False):
    inputs, top = weight.shape[1], 2**bits - 1
    places = torch.arange(inputs)
    if reordered:
        places = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = places // (size if size > 0 else inputs)
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    scales = torch.stack([2 * each.abs().amax(1) / top for each in members], dim=1).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros = (zeros + torch.arange(zeros.numel()).view_as(zeros) % 3 - 1).clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top).long()
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(weight, bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    codes, scales, zeros, groups, values = round_groups(weight, bits, group_size, sym, desc_act)
    return values, {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - int(checkpoint_format == "gptq"), bits),
        "scales": scales.T,
        "g_idx": groups.int(),
        "bias": torch.zeros(len(weight)).half(),
    }


def awq(weight, group_size=32):
    codes, scales, zeros, _, values = round_groups(weight, 4, group_size, symmetric=False)
    qweight, qzeros = (
        words(each.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4) for each in (codes, zeros)
    )
    return values, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def compressed(weight, **arguments):
    """By the format's own library."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    stored = arguments.pop("format")
    given = QuantizationArgs(**arguments)
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, given.group_size),
        "block": given.block_structure,
    }[given.strategy]
    peaks = weight.abs().unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).amax((1, 3))
    scales = peaks / (448 if given.type == "float" else 2 ** (given.num_bits - 1))
    state = {"weight": weight, "weight_scale": scales[0] if given.strategy == "tensor" else scales}
    if not given.symmetric:
        state["weight_zero_point"] = (torch.arange(peaks.numel()).view_as(peaks) % 5 - 2).char()
    compressor = BaseCompressor.get_value_from_registry(stored)
    scheme = QuantizationScheme(targets=["Linear"], weights=given)
    tensors = compressor.compress(state, scheme)
    return compressor.decompress(tensors, scheme)["weight"], tensors


def quantization_config(writer, settings):
    if writer is not compressed:
        return {"quant_method": writer.__name__, "group_size": 32, "sym": False} | settings
    weights = {key: value for key, value in settings.items() if key != "format"}
    return {
        "quant_method": "compressed-tensors",
        "format": settings["format"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def store(folder, exact_folder, writer, settings, chosen=lambda name: "_proj.weight" in name):
    """Quantises `folder`; `exact_folder` gets the values that result."""
    exact = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored = dict(exact)
    for name in filter(chosen, list(exact)):
        exact[name], tensors = writer(stored.pop(name), **settings)
        stored = {name.removesuffix("weight") + w: each for w, each in tensors.items()} | stored
    for target, tensors in ((folder, stored), (exact_folder, exact)):
        save_file({k: v.contiguous() for k, v in tensors.items()}, target / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=quantization_config(writer, settings))
