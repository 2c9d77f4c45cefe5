"""`quantization_config`: how a checkpoint's weights were quantised, and whether they can run."""

import fnmatch
import functools
import re
from typing import Any

import msgspec

from outrider.quant.layouts import FP4, NVFP4, Layout
from outrider.validation import Positive, parse

SOURCE = "config.json: quantization_config"
WHOLE_ROW = 1 << 30  # the group size of a scale that serves every input
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
FLOAT_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")
FP8_TENSOR = Layout(8, WHOLE_ROW, floating=True)
# By ModelOpt's `quant_algo`. Whatever it says of activations, they are not rounded so here.
MODELOPT_LAYOUTS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), FP8_TENSOR),
    "MXFP8": Layout(8, 32, floating=True),
}

_compiled = functools.cache(re.compile)  # a scheme may have more rules than `re` remembers


class Rule(msgspec.Struct):
    modules: str  # a regular expression for the start of their names
    layout: Layout | None  # None leaves them as floats
    rows: int = 1  # that share a scale
    lists_groups: bool = False  # each input's group has to be stored


class Scheme(msgspec.Struct):
    """The tensors' own shapes have the last word. This is what they cannot tell."""

    method: str | None = None
    rules: list[Rule] = []  # the first that matches counts
    zero_shift: int = 0  # GPTQ's first format stores each zero point less one
    reordered: bool = False  # a group's inputs are not adjacent
    shifted_by_word: tuple[int, ...] = ()  # bits at which `zero_shift` was taken off whole words
    # Modules that are named in full, which goes before the rules. A first expert stands for all.
    named: dict[str, Layout | None] = {}

    def rule(self, *spellings: str) -> Rule | None:
        modules = [name.removesuffix(".weight") for name in spellings]
        for module in modules:
            first = re.sub(r"\.experts\.\d+\.", ".experts.0.", module)
            for name in (first, re.sub(r"(?<=\.experts)\.0\..*", "", first)):
                if name in self.named:
                    return Rule("", self.named[name])
        return next((x for x in self.rules if any(map(_compiled(x.modules).match, modules))), None)

    def planned_layout(self, *spellings: str) -> Layout | None:
        rule = self.rule(*spellings)
        return rule.layout.runnable() if rule and rule.layout else None


def read_scheme(config: dict[str, Any]) -> Scheme:
    settings = config.get("quantization_config")
    if not settings:
        return Scheme()
    kind = parse(settings, _Method, SOURCE)
    match method := "modelopt" if kind.quant_algo else kind.quant_method:
        case "modelopt":
            rest = (
                read_scheme(config | {"quantization_config": settings | {"quant_algo": None}})
                if kind.quant_method == "fp8"
                else Scheme()
            )
            return parse(settings, _ModelOpt, SOURCE).scheme(rest)
        case "mxfp4":
            return Scheme("mxfp4", [Rule(r".*\.experts\.", FP4)])
        case "fp8":
            return parse(settings, _Fp8, SOURCE).scheme(config.get("expert_dtype") == "fp4")
        case "awq":
            return parse(settings, _Awq, SOURCE).scheme()
        case "gptq":
            return parse(settings, _Gptq, SOURCE).scheme()
        case "compressed-tensors":
            return parse(settings, _Compressed, SOURCE).scheme()
    raise _unsupported(
        f"the method {method!r}", "awq, gptq, compressed-tensors, modelopt, fp8 or mxfp4"
    )


def _unsupported(what: str, supported: str) -> ValueError:
    return ValueError(
        f"{SOURCE}: {what} is not supported; give weights with {supported}, a GGUF file, "
        "or 16-bit weights"
    )


def _group(size: int | None) -> int:
    return size if size and size > 0 else WHOLE_ROW


def _left_alone(parts_of_names: list[str] | None) -> list[Rule]:
    names = "|".join(map(re.escape, parts_of_names or ()))
    return [Rule(rf"(.*\.)?({names})(\.|$)", None)] if names else []


class _Method(msgspec.Struct):
    quant_method: str | None = None
    quant_algo: str | None = None


class _Algorithm(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None

    def layout(self) -> Layout:
        if (layout := MODELOPT_LAYOUTS.get(str(self.quant_algo).upper())) is None:
            raise _unsupported(f"the quant_algo {self.quant_algo!r}", ", ".join(MODELOPT_LAYOUTS))
        if layout == NVFP4 and self.group_size not in (None, NVFP4.group_size):
            raise _unsupported(f"NVFP4 in groups of {self.group_size}", "groups of 16")
        return layout


class _ModelOpt(_Algorithm):
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None  # its name in hf_quant_config.json
    quantized_layers: dict[str, _Algorithm] = {}

    def scheme(self, rest: Scheme) -> Scheme:
        """`rest` is how the checkpoint was quantised before ModelOpt came to it."""
        if self.quant_algo == "MIXED_PRECISION":
            layers = self.quantized_layers.items()
            named = {
                x: each.layout() for x, each in layers if not re.search(r"\.experts\.[1-9]", x)
            }
            return Scheme("modelopt", rest.rules, named=dict(named))
        excluded = self.exclude_modules or self.ignore or []
        patterns = "|".join(fnmatch.translate(each) for each in excluded if "*" in each)
        rules = [Rule(patterns or "(?!)", None), Rule("", self.layout())]
        return Scheme("modelopt", rules, named=dict.fromkeys(x for x in excluded if "*" not in x))


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Positive, Positive] | None = None
    modules_to_not_convert: list[str] | None = None

    def scheme(self, has_fp4_experts: bool) -> Scheme:
        rows, columns = self.weight_block_size or (128, 128)
        rules = _left_alone(self.modules_to_not_convert)
        rules += [Rule(r".*\.experts\.", FP4)] * has_fp4_experts
        named = dict.fromkeys(self.modules_to_not_convert or ())
        return Scheme(
            "fp8", [*rules, Rule("", Layout(8, columns, floating=True), rows)], named=named
        )


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # transformers' name for the version
    modules_to_not_convert: list[str] | None = None

    def scheme(self) -> Scheme:
        if (version := self.version or self.format or "gemm").lower() != "gemm":
            raise _unsupported(f"AWQ's version {version!r}", "its version 'gemm'")
        if self.bits != 4:
            raise _unsupported(f"AWQ with {self.bits} bits", "4 bits")
        layout = Layout(4, _group(self.group_size), has_offsets=True)
        return Scheme("awq", [*_left_alone(self.modules_to_not_convert), Rule("", layout)])


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    desc_act: bool | None = None


class _Meta(msgspec.Struct):
    quantizer: list[str] | str | None = None  # each is `name:version`

    def gptqmodel_version(self) -> str | None:
        named = [self.quantizer] if isinstance(self.quantizer, str) else self.quantizer or []
        versions = dict(each.lower().partition(":")[::2] for each in named)
        return versions.get("gptqmodel")


class _Gptq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    rotation: str | None = None
    # By a pattern of module names, after "+:" or nothing. After "-:", those are left as floats.
    dynamic: dict[str, _Override | bool | None] | None = None
    meta: _Meta | None = None

    def scheme(self) -> Scheme:
        stored = "marlin" if self.is_marlin_format else self.checkpoint_format or self.format
        if stored not in (None, "gptq", "gptq_v2"):
            raise _unsupported(f"GPTQ's format {stored!r}", "its formats 'gptq' or 'gptq_v2'")
        if self.rotation:
            raise _unsupported(f"the rotation {self.rotation!r}", "no rotation")
        rules = []
        for key, given in [*(self.dynamic or {}).items(), ("", None)]:
            override = given if isinstance(given, _Override) else _Override()
            layout = None if key.startswith("-:") else self._layout(override)
            modules = _pattern(["re:" + re.sub("^[+-]:", "", key)])
            act_order = self.desc_act if override.desc_act is None else override.desc_act
            rules.append(Rule(modules, layout, lists_groups=act_order))
        reordered = any(rule.lists_groups for rule in rules)
        if stored == "gptq_v2":
            return Scheme("gptq", rules, reordered=reordered)
        asymmetric = {rule.layout.bits for rule in rules if rule.layout and rule.layout.has_offsets}
        return Scheme("gptq", rules, 1, reordered, self._shifted_by_word(asymmetric))

    def _layout(self, override: _Override) -> Layout:
        if (bits := override.bits or self.bits) not in (2, 3, 4, 8):
            raise _unsupported(f"GPTQ with {bits} bits", "2, 3, 4 or 8 bits")
        symmetric = self.sym if override.sym is None else override.sym
        return Layout(bits, _group(override.group_size or self.group_size), not symmetric)

    def _shifted_by_word(self, asymmetric_bits: set[int]) -> tuple[int, ...]:
        """GPTQModel's way with zero points has changed twice, and only its version tells."""
        version = self.meta.gptqmodel_version() if self.meta else None
        if version is None:
            return ()
        parts = re.match(r"(\d+)\.(\d+)\.(\d+)(.*dev)?", version)
        # A development version comes before its release.
        release = (*map(int, parts.groups()[:3]), -bool(parts[4])) if parts else ()
        is_old, is_new = () < release <= (6, 0, 3, 0), release >= (7, 0, 0, 0)
        mend = "the format 'gptq_v2', symmetric groups"
        if 3 in asymmetric_bits and not (is_old or is_new):
            raise _unsupported(f"asymmetric 3-bit GPTQ from GPTQModel {version!r}", mend)
        # Earlier ones may shift every module's words as if they had the model's bits.
        if asymmetric_bits - {self.bits} and release < (7, 7, 0, 0):
            raise _unsupported(f"asymmetric GPTQ of mixed bits from GPTQModel {version!r}", mend)
        return (2, 3, 4, 8) if is_old else (2, 4, 8)


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _Weights | None = None
    format: str | None = None


class _Compressed(msgspec.Struct):
    format: str | None = None
    config_groups: dict[str, _Group] = {}
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def scheme(self) -> Scheme:
        if self.transform_config:
            raise _unsupported("a transform_config (rotated weights)", "no transforms")
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise _unsupported(f"the sparse format {sparse!r}", "dense storage")
        rules, reordered = [Rule(_pattern(self.ignore or []), None)], False
        # A group that names modules goes before one for every Linear.
        for group in sorted(self.config_groups.values(), key=lambda each: "Linear" in each.targets):
            if weights := group.weights:
                _check(weights, group.format or self.format)
                rows, columns = weights.block_structure or (1, _group(weights.group_size))
                layout = Layout(
                    weights.num_bits, columns, not weights.symmetric, weights.type == "float"
                )
                if layout == NVFP4._replace(name=""):
                    layout = NVFP4
                rules.append(Rule(_pattern(group.targets), layout, rows))
                reordered |= weights.actorder in (True, "group", "dynamic")
        named = dict.fromkeys(x for x in self.ignore or () if not x.startswith("re:"))
        return Scheme("compressed-tensors", rules, reordered=reordered, named=named)


def _check(weights: _Weights, stored: str | None) -> None:
    formats = (*COMPRESSED_FORMATS, *FLOAT_FORMATS)
    if stored not in (None, "dense", "mixed-precision", *formats):
        raise _unsupported(f"the format {stored!r}", f"one of {', '.join(formats)}")
    is_integer = weights.type == "int" and 1 <= weights.num_bits <= 8
    is_fp4 = weights.num_bits == 4 and weights.group_size in (16, 32)
    if not (is_integer or (weights.type == "float" and (weights.num_bits == 8 or is_fp4))):
        supported = "up to 8-bit int, FP8, NVFP4 or MXFP4"
        raise _unsupported(f"{weights.num_bits}-bit {weights.type}", supported)


def _pattern(targets: list[str]) -> str:
    """compressed-tensors names modules exactly, by a regular expression, or by their class."""
    if "Linear" in targets:
        return ""
    targets = [r"re:.*\.embed_tokens$" if t == "Embedding" else t for t in targets]
    patterns = [t[3:] if t.startswith("re:") else f"{re.escape(t)}$" for t in targets]
    try:
        return re.compile("|".join(patterns) if patterns else "(?!)").pattern
    except re.error as error:
        raise ValueError(f"{SOURCE}: a pattern of module names is not valid: {error}") from None
