"""A view gives what the same changes give when they are made to the whole tensor at once."""

import gguf
import msgspec
import pytest
import torch
from safetensors.torch import save_file

from outrider.loading.gguf import matrices
from outrider.loading.gguf.header import read_header
from outrider.loading.index import Index
from outrider.loading.listing import index_tensors
from outrider.loading.origin import Origin
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader, find_tensor
from outrider.loading.views import Deinterleaved, Offset, SomeRows, Transposed, View
from outrider.quant.schemes import Scheme, read_scheme
from outrider.quant.stored import dense, layout_of
from support import tiny_gguf, tiny_quantized
from support.tiny_quantized import awq, compressed, gptq

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def deinterleave(whole, heads):
    each_head = whole.unflatten(0, (heads, -1))
    return torch.cat([each_head[:, 0::2], each_head[:, 1::2]], dim=1).flatten(0, 1)


# Each takes an index and the values of its module `m`, and leaves the result under that name.
def split(index, whole):
    index = index.split("m", before=16, kept=len(whole) - 32, after=16)
    views = index.views | {"x.m.weight": index.views["x.kept.weight"]}
    return msgspec.structs.replace(index, views=views), whole[16:-16]


def unstack(index, whole):
    index = index.unstacked("m", "m{}", len(whole))
    return msgspec.structs.replace(index, views={"x.m.weight": index.views["x.m2.weight"]}), whole[
        2
    ]


def transpose(index, whole):
    return index.changed("m", Transposed()), whole.T


def offset(index, whole):
    return index.changed("m", Offset(1.0)), whole + 1


def unpair(index, whole):
    return index.changed("m", Deinterleaved(4)), deinterleave(whole, 4)


CHAINS = [
    *([step] for step in (split, unstack, transpose, offset, unpair)),
    [split, unpair],
    [unpair, split, split],
    [unstack, split, unpair],
    [unstack, transpose, split],
    [split, transpose, unpair, offset],
    [offset, transpose, transpose],
]


def store(folder, kind, values):
    """Returns an index of `values` as x.m.weight, and what they were rounded to."""
    if kind == "gguf":
        data, out = gguf.quantize(values.numpy(), Q8_0), gguf.GGUFWriter(folder / "m.gguf", "llama")
        out.add_tensor("x.m.weight", data, raw_dtype=Q8_0)
        origin = Origin(str(tiny_gguf.finish(out)))
        header = read_header(origin, "m.gguf")
        index = Index(origin, header.tensors, {"m.gguf": header.mark})
        return index, torch.from_numpy(gguf.dequantize(data, Q8_0))
    if kind == "pickle":
        torch.save({"x.m.weight": values}, folder / "pytorch_model.bin")
    else:
        save_file({"x.m.weight": values}, folder / "model.safetensors")
    return index_tensors(Repository(str(folder)), Scheme()), values


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def check(index, expected, chain, is_quantized, slack=0.0):
    for step in chain:
        index, expected = step(index, expected)
    index = msgspec.msgpack.decode(msgspec.msgpack.encode(index), type=Index)  # as a stage gets it
    shape, keeps_codes = tuple(expected.shape), is_quantized and not {transpose, offset} & {*chain}
    assert bool(find_tensor(index, "x.m.weight", shape).layout) == keeps_codes
    for rows in (range(shape[0]), range(3, 29), range(17, 18)):
        for columns in (range(shape[1]), range(32, 61)):
            found = TensorReader(index).read_matrix("x.m.weight", shape, rows, columns)
            assert bool(layout_of(found)) == keeps_codes
            torch.testing.assert_close(dense(found), expected[rows][:, columns], atol=slack, rtol=0)


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "gguf"])
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: "-".join(s.__name__ for s in chain))
def test_ranges_of_a_view(tmp_path, kind, chain):
    values = draw(3, 96, 128) if unstack in chain else draw(96, 128)
    check(*store(tmp_path, kind, values), chain, is_quantized=kind == "gguf")


FP8_BLOCKS = {"format": "float-quantized", "type": "float", "num_bits": 8, "strategy": "block"}


@pytest.mark.parametrize(
    ("writer", "settings"),
    [(awq, {}), (gptq, {}), (compressed, FP8_BLOCKS | {"block_structure": [32, 128]})],
)
@pytest.mark.parametrize("chain", [[split, unpair], [unstack, split], [split, transpose]])
def test_codes_keep_their_scales(tmp_path, writer, settings, chain):
    values, parts = zip(*(writer(each, **settings) for each in draw(3, 96, 128)))
    gather = torch.stack if unstack in chain else lambda members: members[0]
    tensors = {f"x.m.{word}": gather([each[word] for each in parts]) for word in parts[0]}
    save_file({k: v.contiguous() for k, v in tensors.items()}, tmp_path / "model.safetensors")
    config = {"quantization_config": tiny_quantized.quantization_config(writer, settings)}
    index, expected = index_tensors(Repository(str(tmp_path)), read_scheme(config)), gather(values)
    check(index, expected, chain, is_quantized=True, slack=2**-10 * expected.abs().max().item())


def test_biases_follow_their_weights_and_other_modules_stay(tmp_path):
    tensors = {"x.m.bias": draw(24), "x.norm.weight": draw(8).bfloat16() / 1000}
    save_file(tensors, tmp_path / "model.safetensors")
    index = index_tensors(Repository(str(tmp_path)), Scheme()).split("m", a=8, b=16)
    assert index.views.keys() == {"x.a.bias", "x.b.bias"}
    index = index.changed("b", Deinterleaved(2)).changed("norm", Offset(1.0))
    reader = TensorReader(index.renamed(lambda name: name.replace("x.", "y.")))
    assert torch.equal(reader.read("y.b.bias", (16,)), deinterleave(tensors["x.m.bias"][8:], 2))
    assert torch.equal(reader.read("y.norm.weight", (8,)), tensors["x.norm.weight"].float() + 1)


def test_a_view_asks_only_for_what_it_needs():
    asked = []

    def source(ranges):
        asked.append(list(ranges))
        return torch.zeros(*map(len, ranges))

    view = View("m", changes=(Transposed(), SomeRows(32, 96), Deinterleaved(4)))
    view.read(source, (32, 50), [range(9, 12), range(5, 7)])
    assert asked == [[range(5, 7), range(40, 48)]]  # the one head that has these rows


def test_nothing_is_read_early_and_no_other_blocks_are_unpacked(tmp_path, monkeypatch):
    index, values = store(tmp_path, "gguf", draw(3, 96, 128))
    (tmp_path / "m.gguf").rename(tmp_path / "away")
    index, _ = split(*unstack(index, values))
    assert find_tensor(index, "x.m.weight", (64, 128))
    (tmp_path / "away").rename(tmp_path / "m.gguf")
    seen, read = [], matrices.read_blocks
    monkeypatch.setattr(matrices, "read_blocks", lambda *call: seen.append(call[0]) or read(*call))
    TensorReader(index).read_matrix("x.m.weight", (64, 128), range(5), range(32, 96))
    assert [each.shape for each in seen] == [(5, 2 * 34)]


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "gguf"])
def test_a_wrong_shape_is_told_of_the_stored_tensor(tmp_path, kind):
    index, _ = store(tmp_path, kind, draw(3, 96, 128))
    with pytest.raises(
        ValueError, match=r"x\.m\.weight has shape \[3, 96, 128\], not .* 4 experts"
    ):
        find_tensor(index.unstacked("m", "m{}", 4), "x.m0.weight", (96, 128))
    index = index.unstacked("m", "m{}", 3).split("m0", a=32, b=32)
    with pytest.raises(ValueError, match=r"x\.m\.weight has shape \[96, 128\].* \[64, 128\]"):
        find_tensor(index, "x.a.weight", (32, 128))
