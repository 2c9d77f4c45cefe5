"""Tiny checkpoints made into what DeepSeek publishes: other names, draft layers, FP8 and FP4."""

import json
import re
import tempfile

import torch
from safetensors.torch import load_file, save_file

from support import tiny_models
from support.helpers import edit_json
from support.tiny_heads import draw

LAYERS, WIDTH = 6, 64
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read(folder):
    return {name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()}


def write(folder, tensors):
    save_file(
        {name: each.contiguous() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def released_name(name):
    renames = {
        "embed_tokens.": "embed.",
        "hc_head.hc_": "hc_head_",
        ".attn.norm.": ".attn.kv_norm.",
    }
    for saved, released in renames.items():
        name = name.replace(saved, released)
    return name.removeprefix("model.")


def as_released(folder):
    """Gives a DeepSeek-V4 folder the released tensor names and config keys."""
    write(folder, {released_name(name): each for name, each in read(folder).items()})
    scaling = {
        "type" if key == "rope_type" else key: value for key, value in tiny_models.YARN.items()
    }
    edit_json(
        folder / "config.json",
        [
            "compress_rates",
            "rope_parameters",
            "layer_types",
            "mlp_layer_types",
            "partial_rotary_factor",
        ],
        compress_ratios=[1, 4, 128, 4, 128, 4, 0],
        num_hash_layers=2,
        rope_scaling=scaling,
    )


def draft_layer_model(family):
    """One layer with experts, of the kind that `family` drafts with."""
    only = (
        {"compress_ratios": [0], "num_hash_layers": 0}
        if family == "deepseek_v4"
        else {"first_k_dense_replace": 0}
    )
    return tiny_models.build(family, seed=1, num_hidden_layers=1, **only)


def add_mtp(folder, family):
    """Returns the tensors that stand around the draft layer."""
    with tempfile.TemporaryDirectory() as temporary:
        draft_layer_model(family).save_pretrained(temporary)
        inner = read(temporary)
    own = {"enorm": (WIDTH,), "hnorm": (WIDTH,)}
    if family == "deepseek_v4":
        prefix, own = "mtp.0.", own | {"e_proj": (WIDTH, WIDTH), "h_proj": (WIDTH, WIDTH)}
        kept = {released_name(k).removeprefix("layers.0."): v for k, v in inner.items()}
        del kept["embed.weight"], kept["head.weight"]
    else:
        prefix, own = (
            f"model.layers.{LAYERS}.",
            own | {"eh_proj": (WIDTH, 2 * WIDTH), "shared_head.norm": (WIDTH,)},
        )
        kept = {k.removeprefix("model.layers.0."): v for k, v in inner.items() if ".layers." in k}
    around = {name: draw(name, shape) for name, shape in own.items()}
    kept |= {f"{name}.weight": each for name, each in around.items()}
    write(folder, read(folder) | {prefix + name: each for name, each in kept.items()})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return around


def to_fp8(weight, block, power_of_two):
    """Codes, scales, and the values that they stand for."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % block, 0, -rows % block))
    scales = padded.abs().unflatten(0, (-1, block)).unflatten(2, (-1, block)).amax((1, 3)) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    spread = torch.kron(scales, torch.ones(block, block))[:rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return (
        codes,
        scales.to(torch.float8_e8m0fnu) if power_of_two else scales,
        codes.float() * spread,
    )


def to_fp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((groups / scales)[..., None] - FP4_VALUES).abs().argmin(-1)
    pairs = codes.flatten(1).to(torch.uint8)
    packed = (pairs[:, 0::2] | pairs[:, 1::2] << 4).view(torch.int8)
    return packed, scales[..., 0].to(torch.float8_e8m0fnu), (FP4_VALUES[codes] * scales).flatten(1)


def store_in_few_bits(folder, exact_folder, block):
    """Quantises `folder` as its family is published; `exact_folder` gets the values that result."""
    config, stored, exact = json.loads((folder / "config.json").read_text()), {}, {}
    is_v4 = config["model_type"] == "deepseek_v4"
    for name, weight in read(folder).items():
        stored[name] = exact[name] = weight
        if (
            re.search(r"(_proj(_with_mqa)?|\.w[123]|\.w[qo]_[ab]|attn\.wkv)\.weight$", name)
            and "weights_proj" not in name
        ):
            is_fp4 = is_v4 and ".experts." in name
            stored[name], scales, exact[name] = (
                to_fp4(weight) if is_fp4 else to_fp8(weight, block, is_v4)
            )
            stored[name.removesuffix("weight") + ("scale" if is_v4 else "weight_scale_inv")] = (
                scales
            )
    write(folder, stored)
    write(exact_folder, exact)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    edit_json(folder / "config.json", quantization_config=scheme)
