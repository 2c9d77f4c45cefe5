"""AWQ, GPTQ and compressed-tensors checkpoints."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from outrider.config.options import EngineOptions
from outrider.layers.precision import Precision
from outrider.layers.scope import Scope
from outrider.layers.weights import Linear, Split
from outrider.loading.listing import index_tensors
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.ops.reference.backend import ReferenceOps
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized
from outrider.quant.schemes import read_scheme
from outrider.quant.stored import dense
from outrider.runner.source import check_tensors, open_model
from support import tiny_deepseek, tiny_models, tiny_quantized
from support.helpers import complete, cpu_llm, draft_model, edit_json, plan
from support.oracle import GREEDY, PROMPT, scores
from support.tiny_quantized import awq, compressed, gptq

PACKED = {"format": "pack-quantized", "strategy": "group", "num_bits": 4, "group_size": 32}
INT8 = {"format": "int-quantized", "strategy": "channel", "num_bits": 8}
FP8 = {"format": "float-quantized", "type": "float", "num_bits": 8}
FLOATING = Layout(8, 128, floating=True)
FORMATS = [
    (awq, {"group_size": 128}, Layout(4, 64, True)),
    (awq, {"group_size": 8}, None),
    (gptq, {"sym": True}, Layout(4, 32)),
    (gptq, {"checkpoint_format": "gptq_v2", "group_size": -1}, Layout(4, 64, True)),
    (gptq, {"group_size": 256}, Layout(4, 64, True)),  # the last group is partial
    (gptq, {"desc_act": True, "group_size": 64}, Layout(4, 64, True)),
    *((gptq, {"bits": bits}, Layout(max(bits, 4), 32, True)) for bits in (2, 3, 8)),
    (compressed, PACKED, Layout(4, 32)),
    (compressed, PACKED | {"symmetric": False, "group_size": 16}, Layout(6, 16, True)),
    (compressed, PACKED | {"num_bits": 8, "symmetric": False}, Layout(8, 32, True)),
    (compressed, INT8 | {"format": "pack-quantized", "num_bits": 4}, Layout(4, 64)),
    (compressed, INT8, Layout(8, 64)),
    (compressed, INT8 | {"symmetric": False, "strategy": "tensor"}, Layout(8, 64, True)),
    (compressed, FP8 | {"strategy": "tensor"}, FLOATING),
    (compressed, FP8 | {"strategy": "channel"}, FLOATING),
    (compressed, FP8 | {"strategy": "block", "block_structure": [32, 128]}, FLOATING),
]
reference = ReferenceOps(torch.device("cpu"), torch.get_num_threads())


def matrix(inputs, **outputs):
    return Scope().matrix(inputs, outputs)


def open_tensors(folder, tensors, config=None):
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return index_tensors(Repository(str(folder)), read_scheme({"quantization_config": config}))


@pytest.mark.parametrize(("writer", "settings", "layout"), FORMATS)
def test_a_matrix_and_its_shards_have_the_formats_values(tmp_path, writer, settings, layout):
    torch.manual_seed(0)
    expected, tensors = writer(torch.randn(64, 384), **settings)
    config = tiny_quantized.quantization_config(writer, settings)
    index = open_tensors(tmp_path, {f"m.{word}": each for word, each in tensors.items()}, config)
    linear, reader = matrix(384, m=64), TensorReader(index)
    layouts = check_tensors("it", [linear], index)
    assert layouts.get("m.weight") == index.scheme.planned_layout("m.weight") == layout
    whole, peak = linear.read(reader), expected.abs().max()
    assert (whole.layout if isinstance(whole, Quantized) else None) == layout
    assert (dense(whole) - expected).abs().max() <= 2**-10 * peak  # a scale's and an offset's

    precision = Precision("float32", None, layouts, index.scheme.reordered)
    start = 96  # whole groups in every layout
    linear = matrix(Split(384, range(start, 250)), m=Split(64, range(13, 50)))
    shard = linear.read(reader)
    if index.scheme.reordered:  # it is in int8 now
        assert (dense(shard) - expected[13:50, start:250]).abs().max() <= 2**-7 * peak
    else:
        assert torch.equal(dense(shard), dense(whole)[13:50, start:250])
    size, block_bytes = (shard.layout.group_size, shard.layout.block_bytes) if layout else (1, 4)
    assert linear.num_bytes(precision) == 37 * math.ceil((250 - start) / size) * block_bytes


def library_cases():
    for path in sorted(Path(__file__).with_name("library_files").glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name, config in sorted(file.metadata().items()):
                yield pytest.param(path, name, json.loads(config), id=f"{path.stem}-{name}")


@pytest.mark.parametrize(("path", "name", "config"), list(library_cases()))
def test_a_matrix_that_the_formats_library_packed_has_its_values(tmp_path, path, name, config):
    """library_files/write.py made them, with scales that round nothing."""
    tensors = load_file(path)
    expected = tensors.pop(f"{name}.values")
    reader = TensorReader(open_tensors(tmp_path, tensors, config))
    found = reader.read_matrix(f"{name}.weight", tuple(expected.shape))
    assert isinstance(found, Quantized) and torch.equal(dense(found), expected.float())


def test_gptq_modules_with_settings_of_their_own(tmp_path):
    torch.manual_seed(0)
    model = {"bits": 4, "group_size": 64, "sym": True, "checkpoint_format": "gptq_v2"}
    own = {"bits": 8, "group_size": 32, "sym": False}
    dynamic = {r"-:.*\.floats": {}, r"+:.*\.own": own | {"mse": 2.4}}
    for name, settings, layout in [
        ("m.own", own, Layout(8, 32, True)),
        ("m.other", {}, Layout(4, 64)),
    ]:
        expected, tensors = gptq(torch.randn(32, 128), **model | settings)
        config = model | {"quant_method": "gptq", "dynamic": dynamic}
        index = open_tensors(tmp_path, {f"{name}.{w}": each for w, each in tensors.items()}, config)
        found = TensorReader(index).read_matrix(f"{name}.weight", (32, 128))
        assert found.layout == index.scheme.planned_layout(f"{name}.weight") == layout
        assert (dense(found) - expected).abs().max() <= 2**-10 * expected.abs().max()
    assert index.scheme.planned_layout("m.floats.weight") is None


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_shards_of_a_fused_matrix_add_up_to_it(tmp_path, quantization):
    torch.manual_seed(0)
    shapes = {"a.weight": (8, 192), "b.weight": (6, 192), "a.bias": (8,), "b.bias": (6,)}
    index = open_tensors(tmp_path, {name: torch.randn(shape) for name, shape in shapes.items()})
    x, precision = torch.randn(3, 192), Precision("float32", quantization)

    def product(x, rows=range(8), columns=range(192), rank=0):
        outputs, ranks = {"a": Split(8, rows), "b": Split.of(6)}, SimpleNamespace(rank=rank)
        linear = Linear(outputs, Split(192, columns), bias=True, ranks=ranks)
        linear.load(TensorReader(index), reference, precision)
        return reference.linear(x, linear.matrix)

    rows = range(2, 5)
    left = product(x[:, :64], rows=rows, columns=range(64))
    right = product(x[:, 64:], rows=rows, columns=range(64, 192), rank=1)
    torch.testing.assert_close(left + right, product(x)[:, [2, 3, 4, *range(8, 14)]])


def quantised(tmp_path, family, writer, settings, **choice):
    exact = tiny_models.make(family, tmp_path / "exact", num_hidden_layers=2)
    folder = shutil.copytree(exact, tmp_path / "coded")
    tiny_quantized.store(folder, exact, writer, settings, **choice)
    return folder, exact


@pytest.mark.parametrize(
    ("family", "writer", "settings"),
    [("qwen2", awq, {}), ("qwen3_moe", gptq, {"desc_act": True})],
)
def test_a_model_runs_and_drafts(tmp_path, family, writer, settings):
    folder, exact = quantised(tmp_path, family, writer, settings)
    expected = scores(exact)
    assert (scores(folder, backend="reference") - expected).abs().median() < 0.003
    assert (scores(folder) - expected).abs().median() < 0.05  # activations are rounded
    with cpu_llm(exact, skip_tokenizer_init=True, speculative_config=draft_model(folder)) as llm:
        complete(llm, PROMPT, GREEDY)
        assert llm.stats().accepted_tokens > 5


@pytest.mark.parametrize(
    ("writer", "settings"),
    [(awq, {}), (gptq, {"sym": True}), (compressed, FP8 | {"strategy": "channel"})],
)
def test_fused_projections_stay_quantised_on_each_rank(tmp_path, writer, settings):
    folder, exact = quantised(tmp_path, "phi3", writer, settings)
    options = EngineOptions(model=str(folder))
    source = open_model(Repository(options.model), options)
    model = source.declare()
    names = [name for each in model.weights(model.all_layers) for name in each.projections()]
    assert len(names) == 14 and all(map(source.precision.stored_layout, names))
    expected = scores(exact)
    split = scores(folder, backend="reference", tensor_parallel_size=2)
    assert (split - expected).abs().max() < 0.02
    assert (scores(folder, tensor_parallel_size=2) - expected).abs().median() < 0.05


def test_gptq_with_its_settings_and_weights_under_their_old_names(tmp_path):
    folder, _ = quantised(tmp_path, "llama", gptq, {})
    expected, config = scores(folder), json.loads((folder / "config.json").read_text())
    edit_json(
        folder / "config.json", quantization_config=config["quantization_config"] | {"bits": 4}
    )
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert torch.equal(scores(folder), expected)
    edit_json(folder / "config.json", remove=["quantization_config"])
    del config["quantization_config"]["quant_method"]
    old = config["quantization_config"] | {"model_file_base_name": "gptq_model-4bit-32g"}
    edit_json(folder / "quantize_config.json", **old)
    assert torch.equal(scores(folder), expected)


def test_kimi_as_released(tmp_path):
    """Only the routed experts are quantised, and the text model's config says so."""
    routed = {"chosen": lambda name: ".experts." in name}
    folder, exact = quantised(tmp_path, "deepseek_v3", compressed, PACKED, **routed)
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    dense_parts = [
        r"re:.*self_attn.*",
        r"re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|down)_proj.*",
    ]
    text["quantization_config"]["ignore"] += dense_parts
    wrapper = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
    tensors = {f"language_model.{name}": each for name, each in tiny_deepseek.read(folder).items()}
    tiny_deepseek.write(folder, tensors | {"vision_tower.patch.weight": torch.ones(2)})
    assert (scores(folder) - scores(exact)).abs().median() < 0.02
    quantized, floats = (
        json.loads(plan(each, "-sc", "none", "--json"))["stages"][0] for each in (folder, exact)
    )
    assert floats["weight_bytes"] - quantized["weight_bytes"] == 8 * 3 * 32 * 64 * (4 - 4.5 / 8)


def gptqmodel_config(version, **changes):
    meta = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}
    return {"quant_method": "gptq", "sym": False, "meta": meta} | changes


def compressed_config(**changes):
    return tiny_quantized.quantization_config(compressed, PACKED) | changes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "format 'marlin'"),
        ({"quant_method": "gptq", "bits": "four"}, "bits"),
        (gptqmodel_config("7.7.0", rotation="hadamard"), "rotation 'hadamard'"),
        (gptqmodel_config("6.1.0-dev", bits=3), "3-bit GPTQ from GPTQModel '6.1.0-dev'"),
        (gptqmodel_config("7.0.0-dev", bits=3), "3-bit GPTQ from GPTQModel '7.0.0-dev'"),
        (gptqmodel_config("", bits=3), "3-bit GPTQ from GPTQModel ''"),
        (gptqmodel_config("5.8.0", dynamic={".*up_proj": {"bits": 8}}), "mixed bits"),
        (gptqmodel_config("5.8.0", dynamic={"-:(": {}}), "pattern of module names"),
        (compressed_config(format="marlin-24"), "marlin-24"),
        (compressed_config(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed_config(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_a_scheme_is_refused_before_any_weights_are_looked_for(llama, tmp_path, config, message):
    shutil.copy(llama / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=f"quantization_config: .*{message}"):
        cpu_llm(tmp_path)


@pytest.mark.parametrize(
    ("word", "tensor", "message"),
    [
        ("scales", None, "m.qweight .* no scales"),
        ("scales", torch.ones(5, 64), r"m.scales has shape \[5, 64\]"),
        ("qzeros", torch.ones(2, 7).int(), r"m.qzeros has shape \[2, 7\]"),
        ("qzeros", None, "m has no zero points, but config.json says that it is asymmetric"),
        ("g_idx", None, "m has no g_idx, but config.json says that it is in act-order"),
        ("qweight", torch.ones(8, 64), "m.qweight has the unsupported type"),
        ("qweight", torch.ones(()).int(), r"m.qweight has shape \[\]"),
        ("g_idx", torch.arange(64).int(), "m.g_idx names groups that have no scales"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, word, tensor, message):
    tensors = gptq(torch.randn(64, 64))[1] | {word: tensor}
    stored = {f"m.{word}": each for word, each in tensors.items() if each is not None}
    index = open_tensors(
        tmp_path, stored, tiny_quantized.quantization_config(gptq, {"desc_act": True})
    )
    with pytest.raises(ValueError, match=message):
        TensorReader(index).read("m.weight", (64, 64))


@pytest.mark.parametrize("bits", [3, 4])
def test_symmetric_gptq_has_its_zero_in_the_middle_whatever_is_stored(tmp_path, bits):
    settings = {"sym": True, "bits": bits}
    expected, tensors = gptq(torch.randn(64, 128), checkpoint_format="gptq_v2", **settings)
    config = tiny_quantized.quantization_config(gptq, settings)  # which claims the first format
    index = open_tensors(tmp_path, {f"m.{word}": each for word, each in tensors.items()}, config)
    found = dense(matrix(128, m=64).read(TensorReader(index)))
    assert (found - expected).abs().max() <= 2**-10 * expected.abs().max()


def test_an_embedding_may_have_a_scheme_of_its_own():
    config = tiny_quantized.quantization_config(compressed, PACKED | {"symmetric": False})
    config["config_groups"]["group_1"] = {"targets": ["Embedding"], "weights": {"num_bits": 8}}
    scheme = read_scheme({"quantization_config": config})
    assert scheme.planned_layout("model.embed_tokens.weight") == Layout(8, 64)
    assert scheme.planned_layout("model.layers.0.mlp.up_proj.weight") == Layout(4, 32, True)


def test_a_scale_that_would_be_ignored_is_refused(tmp_path):
    index = open_tensors(tmp_path, {"m.weight": torch.ones(4, 4), "m.scale": torch.ones(1)})
    with pytest.raises(ValueError, match=r"m\.scale cannot scale"):
        check_tensors("it", [matrix(4, m=4)], index)


def test_an_expert_in_another_format_is_named(tmp_path):
    def chosen(name):
        return ".experts." in name and ".experts.3." not in name

    folder, _ = quantised(tmp_path, "qwen3_moe", awq, {}, chosen=chosen)
    with pytest.raises(ValueError, match=r"experts\.3\..* another format"):
        cpu_llm(folder, skip_tokenizer_init=True)
