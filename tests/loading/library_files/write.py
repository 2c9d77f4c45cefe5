"""Has AutoAWQ, AutoGPTQ or GPTQModel pack small matrices, and stores what it reads back from them.

    pip install --no-deps --target /tmp/library gptqmodel==7.7.0
    PYTHONPATH=/tmp/library python tests/library_files/write.py gptqmodel 7.7.0

Only the packers are imported, so the library's own requirements need not be met, apart from
GPTQModel's pypcre, logbar and threadpoolctl.
"""

import importlib.util
import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers.pytorch_utils  # noqa: F401  (before it could see the stand-ins below)
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 64, 32
UNUSED = ("accelerate", "accelerate.utils", "datasets", "device_smi")


def skip_start_up(*packages):
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def rounded(bits, sym=False, desc_act=False, group_size=GROUP, lowest_zero=0):
    """A layer whose weights lie on its grid, with scales, zero points and each input's group.

    Scales are powers of two, so that 16 bits hold every weight exactly.
    """
    places = torch.randperm(INPUTS) if desc_act else torch.arange(INPUTS)
    groups = places // (group_size if group_size > 0 else INPUTS)
    shape = OUTPUTS, int(groups.max()) + 1
    scales = 2.0 ** torch.randint(-9, -4, shape)
    zeros = torch.randint(lowest_zero, 2**bits, shape).float()
    zeros[3, 0] = lowest_zero  # a zero point of 0 cannot be stored less one
    if sym:
        zeros.fill_(2 ** (bits - 1))
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    codes = torch.randint(2**bits, (OUTPUTS, INPUTS))
    layer.weight.data = ((codes - zeros[:, groups]) * scales[:, groups]).half()
    return layer, scales, zeros, groups.int()


def copied(module):
    return {word: each.clone() for word, each in module.state_dict().items()}


def gptq_settings():
    for bits in (2, 3, 4, 8):
        plain = {"bits": bits, "sym": False, "desc_act": False, "group_size": GROUP}
        yield plain | {"desc_act": bits % 4 == 0}
        if bits in (3, 4):
            yield plain | {"sym": True, "group_size": -1 if bits == 4 else GROUP}


def autoawq(version):
    skip_start_up("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for size in (GROUP, INPUTS):
        layer, scales, zeros, _ = rounded(4, group_size=size)
        module = WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T, zeros=zeros.T)
        values = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, size)
        config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}
        yield config, copied(module), values.T, layer


def auto_gptq(version):
    skip_start_up("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for settings in gptq_settings():
        # It spoils the rest of a word when it packs a zero point of 0.
        layer, *grid = rounded(**settings, lowest_zero=1)
        module = QuantLinear(settings["bits"], settings["group_size"], INPUTS, OUTPUTS, False)
        module.pack(layer, *grid)
        values = module(torch.eye(INPUTS).half())
        yield {"quant_method": "gptq"} | settings, copied(module), values.T, layer


def gptqmodel(version):
    skip_start_up("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear import torch as kernels
    from gptqmodel.utils import model as formats

    kind = getattr(kernels, "TorchLinear", None) or kernels.TorchQuantLinear
    make = partial(kind, in_features=INPUTS, out_features=OUTPUTS, pack_dtype=torch.int32)
    first = [(settings, "gptq") for settings in gptq_settings()]
    second = [(each, "gptq_v2") for each, _ in first if not each["sym"] and each["bits"] in (3, 4)]
    for settings, stored_as in first + second:
        layer, *grid = rounded(**settings)
        module, bits = make(**settings), settings["bits"]
        getattr(module, "pack_original", module.pack)(layer, *grid)
        if stored_as == "gptq":  # as it saves
            shift = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
            formats.convert_gptq_v2_to_v1_format_module(module, shift)
        stored = copied(module)
        if stored_as == "gptq":  # as it loads
            formats.convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        module.optimize = MagicMock()  # it would compile
        module.post_init()
        config = {"quant_method": "gptq", "checkpoint_format": stored_as} | settings
        config["meta"] = {"quantizer": [f"gptqmodel:{version}"]}
        yield config, stored, module.dequantize_weight().T, layer


if __name__ == "__main__":
    library, version = sys.argv[1:]
    sys.modules |= {name: MagicMock() for name in UNUSED}
    torch.manual_seed(0)
    tensors, configs = {}, {}
    for index, (config, stored, values, layer) in enumerate(globals()[library](version)):
        assert torch.equal(values.half(), layer.weight), f"it cannot read back {config}"
        stored["values"] = values.half()
        tensors |= {f"{index}.{word}": each.contiguous() for word, each in stored.items()}
        configs[str(index)] = json.dumps(config)
    save_file(tensors, Path(__file__).with_name(f"{library}-{version}.safetensors"), configs)
