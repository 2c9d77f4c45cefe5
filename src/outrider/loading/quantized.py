"""Matrices that safetensors files keep as codes and scales: FP8, MXFP4, NVFP4, AWQ, GPTQ and
compressed-tensors. They differ only in how the codes and the zero points are laid out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.loading.index import FLOAT_TYPES, StoredTensor
from outrider.loading.views import Shape
from outrider.quant.arrangements import Arrangement, packed
from outrider.quant.blocks import Blocks
from outrider.quant.layouts import FP4, NVFP4, Layout
from outrider.quant.quantize import quantize
from outrider.quant.quantized import Quantized, from_groups
from outrider.quant.schemes import WHOLE_ROW, Rule, Scheme
from outrider.quant.stored import Rows

# Gives a tensor that is read from its file only where it is touched.
Load = Callable[[StoredTensor], Tensor]

SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scales", "scale")
FP4_CODES = ("weight", "weight_packed")
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that each of 8 outputs is in
# What GPTQModel takes off successive words of zero points, by their bits. A zero point of 0 then
# borrows from the next. The 3-bit words are in the wrong order to take one off each.
WORD_SHIFTS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


class QuantizedMatrix(ABC):
    """Checks the shapes of its tensors when it is made."""

    floating = False
    scale_dtype = torch.float16
    scales_by_input = False  # stored as [groups, outputs]

    def __init__(
        self, parts: dict[str, StoredTensor], shape: Shape, scheme: Scheme, rule: Rule
    ) -> None:
        self._parts, self._scheme = parts, scheme
        self._outputs, self._inputs = shape
        self._bits = self._check_codes()
        self._scales = self._part(*SCALE_NAMES)
        self._rows, self._group = self._find_block(rule)
        has_zeros = self._check_zeros()
        self._has_offsets = rule.layout.has_offsets if rule.layout else has_zeros
        if self._has_offsets and not has_zeros:
            raise self._lack("zero points", "asymmetric")
        self._groups = parts.get("g_idx") or parts.get("weight_g_idx")
        if self._groups:
            _require(self._groups, (self._inputs,))
        elif rule.lists_groups and self._group < self._inputs:
            raise self._lack("g_idx", "in act-order")

    @property
    def layout(self) -> Layout | None:
        """None if its groups are too small for any, so that it is read as floats."""
        return self._stored_layout.runnable()

    def read(self, load: Load, rows: range, columns: range) -> Rows:
        groups = self._irregular_groups(load)
        if groups is None:
            layout = self._stored_layout.cut_at(columns.start)
            return self._assemble(load, rows, columns, layout)
        order, in_line = groups.argsort(stable=True), torch.arange(self._inputs) // self._group
        if len(columns) == self._inputs and torch.equal(groups[order], in_line) and self.layout:
            weight = self._assemble(load, rows, columns, self.layout, order)
            assert isinstance(weight, Quantized)
            return replace(weight, order=order.int())
        # A range of these columns holds a part of every group, and no layout has such groups.
        exact = self._assemble(load, rows, range(self._inputs), None, order, groups[order])
        assert isinstance(exact, Tensor)
        return quantize(exact[:, order.argsort()[columns.start : columns.stop]], 8)

    def _assemble(
        self,
        load: Load,
        rows: range,
        columns: range,
        layout: Layout | None,
        order: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor | Quantized:
        """With no layout, each weight gets a scale of its own, and the result is floats."""
        size, bits = (layout.group_size, layout.bits) if layout else (1, self._bits)
        if groups is None:
            groups = torch.arange(columns.start, columns.stop, size) // self._group
        blocks = torch.arange(rows.start, rows.stop) // self._rows
        scales = self._by_output(_as_scales(load(self._scales)), self.scales_by_input)
        scales = scales[blocks[0] : blocks[-1] + 1].float()[blocks - blocks[0]][:, groups]
        codes, zeros, offsets = self._codes(load, rows, columns), self._zeros(load), None
        if order is not None:
            codes = torch.from_numpy(codes.numpy().take(order.numpy(), axis=1))  # torch's is slower
        if zeros is not None:
            shifts = 2 ** (self._bits - 1) - zeros[blocks][:, groups].float()
            offsets = shifts * scales if self._has_offsets or shifts.any() else None
        if layout is None:
            return Quantized(codes, scales, bits, len(columns), self.floating, offsets).dequantize()
        if bits > self._bits:
            codes = codes + (2 ** (bits - 1) - 2 ** (self._bits - 1))
        halves = None if offsets is None else offsets.half()
        return from_groups(codes.contiguous(), scales.to(self.scale_dtype), layout, halves)

    @abstractmethod
    def _check_codes(self) -> int:
        """Returns the bits of a code."""

    @abstractmethod
    def _codes(self, load: Load, rows: range, columns: range) -> Tensor:
        """One to a byte, and integers unsigned."""

    def _check_zeros(self) -> bool:
        """Returns whether there are any."""
        return False

    def _zeros(self, load: Load) -> Tensor | None:
        """The code that stands for zero, in the scales' shape."""
        return None

    @property
    def _stored_layout(self) -> Layout:
        return Layout(self._bits, self._group, self._has_offsets, self.floating)

    @property
    def _scales_shape(self) -> Shape:
        return -(-self._outputs // self._rows), -(-self._inputs // self._group)

    def _part(self, *words: str) -> StoredTensor:
        if found := next((self._parts[word] for word in words if word in self._parts), None):
            return found
        beside = next(iter(self._parts.values()))
        raise ValueError(f"{beside.key} has the type {beside.dtype}, but no scales beside it")

    def _lack(self, what: str, claim: str) -> ValueError:
        module = self._scales.key.rpartition(".")[0]
        return ValueError(f"{module} has no {what}, but config.json says that it is {claim}")

    def _find_block(self, rule: Rule) -> tuple[int, int]:
        """The outputs and inputs that share a scale: as the config says, if the shapes agree."""
        direction = -1 if self.scales_by_input else 1
        found = (*self._scales.shape[::direction], 1, 1)[:2]
        stated = (rule.rows, rule.layout.group_size) if rule.layout else (1, WHOLE_ROW)
        blocks = [(WHOLE_ROW, WHOLE_ROW), (1, WHOLE_ROW), stated]
        if found[1] and self._inputs % found[1] == 0:
            blocks.append((1, self._inputs // found[1]))
        for rows, columns in blocks:
            if (-(-self._outputs // rows), -(-self._inputs // columns)) == found:
                return rows, columns
        expected = [-(-self._outputs // stated[0]), -(-self._inputs // stated[1])]
        raise ValueError(
            f"{self._scales.key} has shape {list(self._scales.shape)}, not {expected[::direction]}"
        )

    def _by_output(self, values: Tensor, transposed: bool = False) -> Tensor:
        return values.T if transposed else values.reshape(self._scales_shape)

    def _irregular_groups(self, load: Load) -> Tensor | None:
        """Each input's group, unless groups are plain runs of inputs."""
        if self._groups is None:
            return None
        groups = load(self._groups).long()
        # compressed-tensors writes -1 where it has not reordered.
        if torch.equal(groups, torch.arange(self._inputs) // self._group) or groups.max() < 0:
            return None
        if not 0 <= groups.min() <= groups.max() < self._scales_shape[1]:
            raise ValueError(f"{self._groups.key} names groups that have no scales")
        return groups


class Fp8(QuantizedMatrix):
    floating, scale_dtype = True, torch.float32

    def _check_codes(self) -> int:
        _require(self._parts["weight"], (self._outputs, self._inputs))
        return 8

    def _codes(self, load: Load, rows: range, columns: range) -> Tensor:
        return cut(load(self._parts["weight"]), rows, columns).view(torch.uint8)


class Fp4(QuantizedMatrix):
    """MXFP4, whose scales are powers of two."""

    floating, scale_dtype = True, torch.bfloat16
    _ARRANGEMENT = Arrangement(FP4, {"codes": packed(0, 32, 4), "scale": packed(128, 1, 8)})

    def read(self, load: Load, rows: range, columns: range) -> Rows:
        scales = _as_scales(load(self._scales))
        has_exponents = scales.dtype == torch.float8_e8m0fnu
        if has_exponents and (self._rows, self._group, self._inputs % 32) == (1, 32, 0):
            sections = tuple(  # as it was released, which needs no unpacking
                cut(each, rows).view(torch.uint8).unflatten(1, (self._inputs // 32, -1))
                for each in (load(self._part(*FP4_CODES)).flatten(1), scales)
            )
            return Blocks(sections, self._ARRANGEMENT, self._inputs).columns(columns)
        if not set(scales.float().frexp().mantissa.unique().tolist()) <= {0, 0.5}:
            raise ValueError(f"{self._scales.key} scales FP4, so it must hold powers of two")
        return super().read(load, rows, columns)

    def _check_codes(self) -> int:
        codes = self._part(*FP4_CODES)
        in_blocks = (self._inputs // 32, 16) if len(codes.shape) == 3 else (self._inputs // 2,)
        _require(codes, (self._outputs, *in_blocks))
        return 4

    def _codes(self, load: Load, rows: range, columns: range) -> Tensor:
        return unpack(cut(load(self._part(*FP4_CODES)).flatten(1), rows), 4, columns)


class Nvfp4:
    """ModelOpt multiplies by a scale for the whole matrix, and compressed-tensors divides."""

    layout: Layout | None = NVFP4
    ARRANGEMENT = Arrangement(NVFP4, {"codes": packed(0, 16, 4), "scale": packed(64, 1, 8)})

    def __init__(self, parts: dict[str, StoredTensor], shape: Shape) -> None:
        self._codes, self._inputs = parts.get("weight_packed") or parts["weight"], shape[1]
        self._scales, self._divides = parts["weight_scale"], "weight_global_scale" in parts
        gain = parts.get("weight_global_scale") or parts.get("weight_scale_2")
        if gain is None or math.prod(gain.shape) != 1 or self._inputs % 16:
            raise ValueError(f"{self._codes.key} is NVFP4 without a single scale for it all")
        self._gain = gain
        _require(self._codes, (shape[0], self._inputs // 2))
        _require(self._scales, (shape[0], self._inputs // 16))

    def read(self, load: Load, rows: range, columns: range) -> Rows:
        sections = tuple(
            cut(load(each), rows).view(torch.uint8).unflatten(1, (self._inputs // 16, -1))
            for each in (self._codes, self._scales)
        )
        gain = load(self._gain).float().view(1)
        gains = (1 / gain if self._divides else gain).repeat(len(rows))
        return Blocks(sections, self.ARRANGEMENT, self._inputs, gains=gains).columns(columns)


class Compressed(QuantizedMatrix):
    """compressed-tensors' integers: signed bytes, or words of codes along the inputs."""

    def _check_codes(self) -> int:
        if "weight_packed" not in self._parts:
            _require(self._parts["weight"], (self._outputs, self._inputs))
            return 8
        words = self._parts["weight_packed"]
        bits = _bits(words, 1, self._inputs)
        _require(words, (self._outputs, _words(self._inputs, bits)), "int32")
        return bits

    def _codes(self, load: Load, rows: range, columns: range) -> Tensor:
        if words := self._parts.get("weight_packed"):
            return unpack(cut(load(words), rows), self._bits, columns)
        return cut(load(self._parts["weight"]), rows, columns).view(torch.uint8) ^ 128

    def _check_zeros(self) -> bool:
        zeros, (rows, groups) = self._parts.get("weight_zero_point"), self._scales_shape
        if zeros and zeros.dtype == "int32":
            _require(zeros, (_words(rows, self._bits), groups))
        elif zeros and math.prod(zeros.shape) != rows * groups:
            _require(zeros, self._scales.shape)
        return zeros is not None

    def _zeros(self, load: Load) -> Tensor | None:
        if not (zeros := self._parts.get("weight_zero_point")):
            return None
        if zeros.dtype == "int32":
            return unpack(load(zeros).T, self._bits, range(self._scales_shape[0])).T
        return self._by_output(load(zeros)).float() + 2 ** (self._bits - 1)


class Gptq(QuantizedMatrix):
    """Words of codes run along the inputs, and words of zero points along the outputs."""

    scales_by_input = True

    def _check_codes(self) -> int:
        words = self._parts["qweight"]
        bits = _bits(words, 0, self._inputs)
        _require(words, (_words(self._inputs, bits), self._outputs), "int32")
        return bits

    def _codes(self, load: Load, rows: range, columns: range) -> Tensor:
        return unpack(cut(load(self._parts["qweight"]).T, rows), self._bits, columns)

    def _check_zeros(self) -> bool:
        if zeros := self._parts.get("qzeros"):
            _require(zeros, (self._scales_shape[1], _words(self._outputs, self._bits)), "int32")
        return zeros is not None

    def _zeros(self, load: Load) -> Tensor | None:
        if not (zeros := self._parts.get("qzeros")):
            return None
        words = load(zeros)
        # A symmetric scheme's repeat up to three words, which writers disagree on and kernels skip.
        if not self._has_offsets and len(words.unique()) <= 3:
            return None
        shift = self._scheme.zero_shift
        if self._bits in self._scheme.shifted_by_word:
            taken = torch.tensor(WORD_SHIFTS[self._bits])
            words, shift = (words + taken[torch.arange(words.shape[1]) % len(taken)]).int(), 0
        return self._outputs_of(words, range(self._outputs)) + shift & 2**self._bits - 1

    def _outputs_of(self, words: Tensor, rows: range) -> Tensor:
        return unpack(words, self._bits, rows).T


class Awq(Gptq):
    """Words of codes run along the outputs too, in an order that suits its CUDA kernel."""

    def _check_codes(self) -> int:
        _require(self._parts["qweight"], (self._inputs, _words(self._outputs, 4)), "int32")
        return 4

    def _codes(self, load: Load, rows: range, columns: range) -> Tensor:
        return self._outputs_of(cut(load(self._parts["qweight"]), columns), rows)

    def _outputs_of(self, words: Tensor, rows: range) -> Tensor:
        first, stop = rows.start // 8, _words(rows.stop, 4)
        by_input = words[:, first:stop].T.contiguous()
        nibbles = [(by_input >> 4 * place).byte() & 15 for place in AWQ_PLACES]
        outputs = torch.stack(nibbles, dim=1).flatten(0, 1)
        return outputs[rows.start - 8 * first : rows.stop - 8 * first]


def quantized_matrix(
    parts: dict[str, StoredTensor], shape: Shape, scheme: Scheme
) -> QuantizedMatrix | Nvfp4 | None:
    """None if it is not stored as codes and scales."""
    kind: type[QuantizedMatrix]
    dtype = parts["weight"].dtype if "weight" in parts else None
    if len(shape) != 2 or dtype in FLOAT_TYPES:
        return None
    codes, scales = (next(filter(None, map(parts.get, x)), None) for x in (FP4_CODES, SCALE_NAMES))
    is_fp4 = codes and scales and codes.dtype == "uint8"
    if is_fp4 and "weight_scale" in parts and parts["weight_scale"].dtype == "float8_e4m3fn":
        return Nvfp4(parts, shape)
    if is_fp4:
        kind = Fp4
    elif "qweight" in parts and scheme.method in ("awq", "gptq"):
        kind = Awq if scheme.method == "awq" else Gptq
    elif "weight_packed" in parts or (dtype == "int8" and "weight_scale" in parts):
        kind = Compressed
    elif dtype == "float8_e4m3fn":
        kind = Fp8
    elif dtype == "int8" and parts.keys() & {"scale", "weight_scale_inv"}:
        kind = Fp4
    else:
        return None
    # Rules name modules as the checkpoint does, not as a family has renamed them.
    rule = scheme.rule(next(iter(parts.values())).key.rpartition(".")[0]) or Rule("", None)
    if kind is Fp8 and not rule.layout:
        rule = Rule("", Layout(8, 128, floating=True), 128)
    return kind(parts, shape, scheme, rule)


def _as_scales(stored: Tensor) -> Tensor:
    """Bytes are exponents."""
    return stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored


def cut(matrix: Tensor, *ranges: range) -> Tensor:
    return matrix[tuple(slice(each.start, each.stop) for each in ranges)]


def unpack(rows: Tensor, bits: int, taken: range) -> Tensor:
    """Each row is a stream of codes, lowest bit first. Gives some of them, one to a byte."""
    per_run = 32 // math.gcd(bits, 32)  # the fewest codes that fill whole words
    items = per_run * bits // (8 * rows.itemsize)
    first, stop = taken.start // per_run, -(-taken.stop // per_run)
    runs = rows[:, first * items : stop * items].clone(memory_format=torch.contiguous_format)
    stream = runs.view(-1).view(torch.uint8).view(len(rows), -1)
    if missing := -runs.shape[1] % items:
        stream = pad(stream, (0, missing * rows.itemsize))
    if bits == 8:
        codes = stream
    elif bits == 4:
        pairs = stream.short()
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    else:  # eight codes lie in every `bits` bytes
        joined = pad(stream.unflatten(1, (-1, bits)), (0, 8 - bits)).view(torch.int64)
        codes = torch.cat([(joined >> bits * i & 2**bits - 1).byte() for i in range(8)], dim=-1)
    return codes.flatten(1)[:, taken.start - first * per_run : taken.stop - first * per_run]


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _bits(stored: StoredTensor, axis: int, inputs: int) -> int:
    for bits in (4, 8, 2, 3, 5, 6, 7, 1):
        if stored.shape[axis : axis + 1] == (_words(inputs, bits),):
            return bits
    raise ValueError(f"{stored.key} has shape {list(stored.shape)}, not one for {inputs} inputs")


def _require(stored: StoredTensor, shape: Shape, dtype: str | None = None) -> None:
    if stored.shape != shape:
        raise ValueError(
            f"{stored.key} has shape {list(stored.shape)}, but the config implies {list(shape)}"
        )
    if dtype and stored.dtype != dtype:
        raise ValueError(f"{stored.key} has the unsupported type {stored.dtype}")
