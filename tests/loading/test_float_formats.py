"""NVFP4, MXFP4, MXFP8 and FP8, as ModelOpt, compressed-tensors and OpenAI store them."""

import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outrider.config.options import EngineOptions
from outrider.loading.repository import Repository
from outrider.runner.source import describe_model, open_model
from support import tiny_models, tiny_quantized
from support.helpers import edit_json
from support.oracle import scores
from support.packing import pack
from support.same_text import check
from support.tiny_deepseek import read, write

FORMATS = {"NVFP4A16": "nvfp4-pack-quantized", "MXFP4A16": "mxfp4-pack-quantized"}


def compressed(weight, preset):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    steps = weight.abs().unflatten(1, (-1, scheme.weights.group_size)).amax(2) / 6
    state = {"weight": weight, "weight_scale": steps.log2().ceil().exp2()}
    if preset == "NVFP4A16":
        gain = 448 / steps.max().view(1)
        steps = (steps * gain).to(torch.float8_e4m3fn).float()
        state |= {"weight_scale": steps, "weight_global_scale": gain}
    compressor = BaseCompressor.get_value_from_registry(FORMATS[preset])
    tensors = compressor.compress(state, scheme)
    # Its own result is rounded to bfloat16, so the codes are decoded with scales of one.
    ones = {"weight_scale": torch.ones_like(steps).to(tensors["weight_scale"].dtype)}
    ones = (
        ones | {"weight_global_scale": torch.ones(1)}
        if "weight_global_scale" in state
        else {"weight_scale": torch.full_like(tensors["weight_scale"], 127)}
    )
    levels = compressor.decompress(tensors | ones, scheme)["weight"].float()
    steps = state["weight_scale"] / state.get("weight_global_scale", 1)
    return levels * steps.repeat_interleave(scheme.weights.group_size, 1), tensors


def modelopt(weight, algorithm):
    inputs = {"input_scale": torch.ones(())}
    if algorithm == "NVFP4":
        values, tensors = compressed(weight, "NVFP4A16")
        gain = 1 / tensors.pop("weight_global_scale")[0]
        return values, inputs | {
            "weight": tensors.pop("weight_packed"),
            "weight_scale_2": gain,
        } | tensors
    scales = stored = weight.abs().max() / 448
    if algorithm == "MXFP8":
        exponents = (weight.abs().unflatten(1, (-1, 32)).amax(2) / 448).log2().ceil()
        scales, stored = exponents.exp2().repeat_interleave(32, 1), (exponents + 127).byte()
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return codes.float() * scales, inputs | {"weight": codes, "weight_scale": stored}


def quantize(exact, folder, write_matrix, chosen):
    """`exact` gets the values that result."""
    shutil.copytree(exact, folder)
    values, stored = read(exact), read(exact)
    for name in filter(chosen, list(values)):
        values[name], tensors = write_matrix(name, stored.pop(name))
        stored |= {name.removesuffix("weight") + word: each for word, each in tensors.items()}
    write(exact, values), write(folder, stored)
    return folder


def make(kind, exact, folder):
    if kind in FORMATS:
        quantize(exact, folder, lambda _, x: compressed(x, kind), lambda x: "_proj.weight" in x)
        weights = preset_name_to_scheme(kind, ["Linear"]).weights.model_dump(mode="json")
        config = tiny_quantized.quantization_config(
            tiny_quantized.compressed, weights | {"format": FORMATS[kind]}
        )
        edit_json(folder / "config.json", quantization_config=config)
    else:
        quantize(
            exact,
            folder,
            lambda _, x: modelopt(x, kind),
            lambda x: "_proj.weight" in x and ".0.self_attn" not in x,
        )
        settings = {"quant_algo": kind, "exclude_modules": ["lm_head", "model.layers.0.self_attn*"]}
        edit_json(folder / "hf_quant_config.json", quantization=settings)
    return folder


def planned_and_loaded(folder):
    options = EngineOptions(model=str(folder))
    return [
        each(Repository.of(options), options).precision.layouts
        for each in (describe_model, open_model)
    ]


def assert_runs_as_stored(folder, exact, tmp_path):
    expected = scores(exact)
    planned, loaded = planned_and_loaded(folder)
    assert planned == loaded and loaded
    assert_close(scores(folder, backend="reference"), expected, atol=1e-4, rtol=0)
    ranks = scores(folder, backend="reference", tensor_parallel_size=2)
    assert_close(ranks, expected, atol=1e-4, rtol=0)
    native = scores(folder)
    assert (native - expected).abs().median() < 0.05  # FP4's kernels round activations
    assert torch.equal(scores(pack(folder, tmp_path / "packed")), native)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("kind", [*FORMATS, "NVFP4", "FP8", "MXFP8"])
def test_a_format(tmp_path, family, kind):
    exact = tiny_models.make(
        family, tmp_path / "exact", num_hidden_layers=3, moe_intermediate_size=64
    )
    assert_runs_as_stored(make(kind, exact, tmp_path / "stored"), exact, tmp_path)


def test_nvfp4_keeps_the_text_across_stages_and_chunks(tmp_path):
    folder = make("NVFP4", tiny_models.make("qwen3_moe", tmp_path / "exact"), tmp_path / "stored")
    check(folder, pipeline_parallel_size=2, max_num_batched_tokens=37, num_threads=3)


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5_moe_text"])
def test_mixed_precision_in_modules_that_a_family_renames_or_splits(tmp_path, family):
    exact, layers = tiny_models.make(family, tmp_path / "exact"), {}

    def write_matrix(name, weight):
        kind = "FP8" if "in_proj" in name else "NVFP4"
        layers[name.removesuffix(".weight")] = {"quant_algo": kind}
        return modelopt(weight, kind)

    chosen = ("linear_attn.in_proj_qkv", "up_proj", "down_proj", "lm_head", "out_proj")
    folder = quantize(
        exact, tmp_path / "stored", write_matrix, lambda x: any(y in x for y in chosen)
    )
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "config.json", quantization_config=settings)
    assert_runs_as_stored(folder, exact, tmp_path)


def test_gpt_oss_as_released(tmp_path):
    exact = tiny_models.make("gpt_oss", tmp_path / "exact", intermediate_size=128)
    folder, values, stored = shutil.copytree(exact, tmp_path / "stored"), read(exact), read(exact)
    generator = torch.Generator().manual_seed(0)
    for name in [each for each in values if each.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    write(exact, values), write(folder, stored)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_runs_as_stored(folder, exact, tmp_path)


def test_an_algorithm_that_cannot_run_is_named(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(ValueError, match="the quant_algo 'W4A8_AWQ' is not supported"):
        scores(folder)
