"""Calibrating tiny models."""

import gc
import math
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import kl_div

from outrider.calibration import calibrate, text
from outrider.calibration.budget import ALLOWANCE
from outrider.calibration.layer import Layer
from outrider.config.options import EngineOptions
from outrider.engine.tokenizer import Tokenizer
from outrider.engine.user_turn import UserTurn
from outrider.layers.precision import layout_key
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.ops.cpu.packing import CpuMatrix
from outrider.ops.reference.backend import ReferenceMatrix
from outrider.quant.layouts import Layout
from outrider.quant.panels import panels_shape
from outrider.quant.quantize import quantize
from outrider.quant.stored import dense
from outrider.runner.source import open_model
from support import tiny_models

SIZES = {"num_hidden_layers": 3}
FAMILIES = {
    "llama": SIZES,
    "qwen2": SIZES,  # biases
    "mistral": SIZES,  # a sliding window
    "granitemoe": SIZES,
    "deepseek_v3": SIZES,
    "glm_moe_dsa": SIZES | {"index_topk_pattern": "FSF"},  # layers pass on a selection
    "deepseek_v4": SIZES | {"compress_ratios": [0, 4, 128]},
    "qwen3_5_moe_text": SIZES,  # a recurrence
}


def options_for(folder, **changes):
    usual = {"quantization": "int4", "device": "cpu", "num_threads": 1}
    return EngineOptions(model=str(folder), **usual | changes)


def prompts(seed=0, count=8):
    """From few words, so that activations have something in common, as they do in real text."""
    random = Random(seed)
    return [random.choices(range(24), k=64) for _ in range(count)]


def merged(layers):
    return {name: matrix for layer in layers for name, matrix in layer.items()}


def originals(options, matrices):
    reader = TensorReader(open_model(Repository(options.model), options).index)
    return {name: reader.read(name, matrix.shape) for name, matrix in matrices.items()}


@torch.no_grad()
def logprobs(options, matrices, monkeypatch):
    """Of held-out prompts, with these matrices in place of the checkpoint's."""
    source, read = open_model(Repository(options.model), options), TensorReader.read_matrix

    def substitute(reader, name, *arguments):
        return dense(matrices[name]) if name in matrices else read(reader, name, *arguments)

    held_out = prompts(seed=1, count=3)
    states = [{} for _ in held_out]
    with monkeypatch.context() as patch:
        patch.setattr(TensorReader, "read_matrix", substitute)
        for index in source.declare().all_layers:
            layer = Layer(source, options, index, gradients=True)
            states = [layer.run(*pair, score=True) for pair in zip(held_out, states)]
    return torch.cat([state["logits"] for state in states]).log_softmax(-1)


def divergences(options, calibrated, bits, monkeypatch):
    plain = {name: quantize(x, bits) for name, x in originals(options, calibrated).items()}
    exact, *others = (logprobs(options, each, monkeypatch) for each in ({}, calibrated, plain))
    return [kl_div(each, exact, reduction="batchmean", log_target=True) for each in others]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_comes_closer_than_plain_rounding(family, tmp_path, monkeypatch):
    options = options_for(tiny_models.make(family, tmp_path, **FAMILIES[family]))
    layers = list(calibrate(options, prompts()))
    assert len(layers) == 3
    assert all(f"layers.{index}." in name for index in range(3) for name in layers[index])
    matrices = merged(layers)
    calibrated, plain = divergences(options, matrices, 4, monkeypatch)
    assert calibrated < 0.7 * plain

    layouts, size, plain_size = {}, 0, 0
    for name, matrix in matrices.items():
        key = layout_key(name).replace("gate_proj", "up_proj").replace("w1", "w3")
        assert layouts.setdefault(key, matrix.layout) == matrix.layout
        size += math.prod(panels_shape(matrix.layout, *matrix.shape))
        plain_size += math.prod(panels_shape(Layout(4, 32), *matrix.shape))
    assert size <= ALLOWANCE * plain_size


def test_layers_run_alone_give_the_models_own_logprobs(tmp_path, monkeypatch):
    folder = tiny_models.make("granitemoe", tmp_path, **SIZES)
    model = tiny_models.load(folder)
    expected = torch.cat([tiny_models.score(model, each) for each in prompts(seed=1, count=3)])
    torch.testing.assert_close(logprobs(options_for(folder), {}, monkeypatch), expected)


def test_int8_stays_in_its_plain_layout_and_comes_closer(llama, monkeypatch):
    options = options_for(llama, quantization="int8")
    matrices = merged(calibrate(options, prompts()))
    assert {each.layout for each in matrices.values()} == {quantize(torch.ones(1, 64), 8).layout}
    assert len(matrices) == 6 * 7
    calibrated, plain = divergences(options, matrices, 8, monkeypatch)
    assert calibrated < 0.7 * plain


def test_bits_go_to_the_matrices_that_matter(tmp_path):
    folder = tiny_models.make("llama", tmp_path, **SIZES)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.o_proj.weight"] *= 0.01
    tensors["model.layers.1.self_attn.o_proj.weight"] *= 5
    save_file(tensors, folder / "model.safetensors")
    matrices = merged(calibrate(options_for(folder), prompts()))
    values = [matrices[f"model.layers.{index}.self_attn.v_proj.weight"] for index in (0, 1)]
    assert values[0].layout == Layout(4, 64) and values[1].bits > 4


def test_text_that_the_model_writes_gives_the_same_result_each_time(llama):
    options = options_for(llama, kv_cache_memory_bytes=8 << 20)
    first, second = (merged(calibrate(options, None)) for _ in range(2))
    assert first.keys() == second.keys() and first
    for name, matrix in first.items():
        assert torch.equal(matrix.dequantize(), second[name].dequantize())


def test_the_models_own_prompts_do_not_depend_on_the_date(tmp_path):
    template = "{{ strftime_now('%Y') }}: {{ messages[0].content }}"
    folder = tiny_models.add_tokenizer(tmp_path, template)
    tokenizer = Tokenizer(Repository(str(folder)), trust_remote_code=False)
    assert UserTurn(tokenizer).opening(0) == tokenizer.encode("2025: ", False)


def test_no_layer_stays_loaded(llama):
    def loaded():
        return sum(type(each) in (CpuMatrix, ReferenceMatrix) for each in gc.get_objects())

    gc.collect()
    before = loaded()
    assert [loaded() for _ in calibrate(options_for(llama), prompts())] == [before] * 6


def test_prompts_are_cut_and_joined_into_passages_that_start_with_one():
    short = [[number] * 20 for number in range(1, 9)]
    passages = text.given([*short, *short, [], [0] * 150], 64, 512)
    assert all(0 < len(passage) <= 64 for passage in passages)
    assert sorted(token for each in passages for token in each) == sorted(
        token for each in [*short, [0] * 150] for token in each
    )
    assert all(passage.count(number) in (0, 20) for passage in passages for number in range(1, 9))
    assert sum(map(len, text.given(prompts(count=100), 64, 512))) == text.TOKENS


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({"quantization": None}, prompts(), "needs a quantization"),
        ({"load_format": "dummy"}, prompts(), "the model's own weights"),
        ({"skip_tokenizer_init": True}, None, "needs a tokenizer to write its own text"),
        ({}, [], "at least 256 tokens, and the distinct prompts have 0"),
        ({}, prompts(count=1) * 9, "at least 256 tokens, and the distinct prompts have 64"),
        ({}, [*prompts(), [512]], "token id 512 is outside the vocabulary"),
    ],
)
def test_bad_input_is_refused_at_once(llama, changes, given, message):
    with pytest.raises(ValueError, match=message):
        calibrate(options_for(llama, **changes), given)
