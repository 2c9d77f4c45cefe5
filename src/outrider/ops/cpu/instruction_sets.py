"""Which build of the kernels runs."""

import functools
import logging
import os
import subprocess
import sys

from outrider.ops.cpu import _native

logger = logging.getLogger("outrider")

# These have not run on the processors that they are for. Each has the bits of an older build.
STAND_INS = {"amx": "avx512", "avx512bw": "avx2", "avx_vnni": "avx2"}
LEAST_SPEED = 0.9  # against the older build, in a timing of a few milliseconds
TRIAL_SECONDS = 20
TRIAL = """
import importlib.util, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
print(native.trial(*sys.argv[2:]))
"""


def instruction_set() -> str:
    available = _native.instruction_sets()
    if (chosen := os.environ.get("OUTRIDER_INSTRUCTION_SET")) is None:
        return next(name for name in available if name not in STAND_INS or _passes_trial(name))
    if chosen not in available:
        raise ValueError(
            f"OUTRIDER_INSTRUCTION_SET is {chosen!r}, but this processor runs only "
            + ", ".join(available)
        )
    return chosen


def stored_name() -> str:
    """What a KV store knows these kernels by."""
    return STAND_INS.get(name := instruction_set(), name)


@functools.cache
def _passes_trial(name: str) -> bool:
    """In a process of its own, which an illegal instruction would end."""
    command = [sys.executable, "-I", "-S", "-c", TRIAL, _native.__file__, name, STAND_INS[name]]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=TRIAL_SECONDS)
        speed = float(done.stdout)
    except (OSError, subprocess.SubprocessError):
        speed = 0
    if not speed:
        logger.warning(
            "The %s kernels failed their check on this processor, so they are not used", name
        )
    return speed >= LEAST_SPEED
