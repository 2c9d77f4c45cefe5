"""The Triton backend on an Ascend card. On the device "cpu", the interpreter runs its tiles."""

import logging
import re
from dataclasses import replace

import torch

from outrider.ops.cuda.backend import CudaOps
from outrider.ops.cuda.launch import TRANSLATIONS
from outrider.ops.npu.graphs import NpuRecorder
from outrider.ops.npu.target import Ascend, compiler_options

logger = logging.getLogger(__name__)

# The first 910s, one of which is a plain "Ascend910B", and the 310s have no bfloat16.
SUPPORTED = re.compile(r"Ascend(910B\d|910_9|9[5-9]\d)")

TRANSLATIONS["npu"] = compiler_options


class NpuOps(CudaOps):
    name = "npu"
    target = Ascend()

    def _open_card(self) -> None:
        runtime = torch.get_device_module("npu")
        card = runtime.get_device_properties(self.device)
        if not SUPPORTED.match(card.name):
            raise ValueError(
                f"backend 'npu' needs an Atlas A2 (Ascend 910B) or newer, but this card is an "
                f"{card.name}; use backend 'reference'"
            )
        runtime.config.allow_internal_format = False  # the kernels read every tensor as rows
        self._packs_on = torch.device("cpu")  # CANN's shifts take only some types of integer
        self._recorder = NpuRecorder(self.device)
        self.programs = 2 * card.cube_core_num
        if not _widens_products(self.device):
            logger.warning("This CANN or torch_npu rounds 16-bit products, and so the logits")
            self.target = replace(self.target, widening_products=False)


def _widens_products(device: torch.device) -> bool:
    ones = torch.ones(16, 16, device=device)
    try:
        for x in (ones.bfloat16(), ones.half()):
            torch.mm(x, x.T, out_dtype=torch.float32).cpu()  # errors may come only with a wait
    except RuntimeError:
        return False
    return True
