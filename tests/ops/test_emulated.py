"""Kernels for processors other than this one, under emulation."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from outrider.ops.cpu import _native

ROOT = Path(__file__).parents[2]
TOOLS = ("make", "cmake", "qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-g++")

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, TOOLS)),
    reason=f"needs an x86 machine with {', '.join(TOOLS)}",
)


def build(machine):
    program = f"build/{machine}/kernel_outputs"
    subprocess.run(["make", "--directory", ROOT, program], check=True)
    return ROOT / program


def run(*command):
    done = subprocess.run(command, capture_output=True, check=True)
    chosen = re.search(r"kernels: (\w+)", done.stderr.decode())[1]  # among QEMU's warnings
    return chosen, np.frombuffer(done.stdout, np.float32)


@pytest.fixture(scope="module")
def x86():
    return build("x86_64")


@pytest.fixture(scope="module")
def avx2_outputs(x86):
    """test_kernels.py checks these against the reference backend."""
    chosen, outputs = run("qemu-x86_64", "-cpu", "Haswell", x86)
    assert chosen == "avx2" and np.isfinite(outputs).all() and len(outputs) > 10**5
    return outputs


def test_neon_has_the_same_bits_as_avx2(avx2_outputs):
    qemu, program = (
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"],
        build("aarch64"),
    )
    chosen, outputs = run(*qemu, "neoverse-n1", program)
    assert chosen == "neon"
    np.testing.assert_array_equal(outputs, avx2_outputs)
    assert run(*qemu, "cortex-a53", program)[0] == "portable"


@pytest.mark.parametrize(
    "name", [name for name in _native.instruction_sets() if name != "portable"]
)
def test_this_processor_has_the_same_bits_as_avx2(x86, avx2_outputs, name):
    np.testing.assert_array_equal(run(x86, name)[1], avx2_outputs)


@pytest.mark.skipif("avx512" not in _native.instruction_sets(), reason="needs AVX-512 with VNNI")
def test_amx_has_the_same_bits_with_scalar_tiles(avx2_outputs, tmp_path):
    flags = "-std=c++20 -Og -march=icelake-server -ffp-contract=off -fno-strict-aliasing -pthread"
    sources = ["tests/ops/kernel_outputs.cpp", "tests/ops/amx_twin.cpp"]
    library, program = next(ROOT.glob("build/cp*/libkernels.a")), tmp_path / "kernel_outputs"
    command = ["g++", *flags.split(), "-Icsrc", *sources, library, "-o", program]
    subprocess.run(command, cwd=ROOT, check=True)
    np.testing.assert_array_equal(run(program)[1], avx2_outputs)


def test_a_processor_without_avx_falls_back(x86):
    chosen, outputs = run("qemu-x86_64", "-cpu", "Nehalem", x86)
    assert chosen == "portable"
    np.testing.assert_array_equal(outputs, run(x86, "portable")[1])


def test_the_installed_module_runs_without_avx():
    script = f"""
import importlib.util, numpy as np
spec = importlib.util.spec_from_file_location("_native", {_native.__file__!r})
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
[name] = native.instruction_sets()
blocks = np.ones((1, 1, 1, 512), np.float32).view(np.uint8)
arrays, plain = (blocks, blocks[:, :0], None, None, None, None), (False, ("identity", np.inf), None)
matrix = native.Matrix(*arrays, "float32", 1, 32, 0, 32, *plain)
program = native.Program()
rows, x, out = np.ones(1, "i"), np.ones((1, 32), "f"), np.ones((1, 1), "f")
program.linear(rows, x, None, matrix, 1.0, None, out)
native.Executor(2, name, []).run(program)
print(name, out.item())
"""
    qemu = ["qemu-x86_64", "-U", "OPENBLAS_CORETYPE"]  # which would force AVX on NumPy
    command = [*qemu, "-cpu", "Nehalem", sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True) == "portable 32.0\n"


@pytest.mark.skipif(
    not os.environ.get("OUTRIDER_EMULATE_AVX512"),
    reason="compiles for 30 s; set OUTRIDER_EMULATE_AVX512=1, with libsimde-dev installed",
)
def test_emulated_avx512_has_the_same_bits_as_avx2(avx2_outputs, tmp_path):
    flags = "-std=c++20 -Og -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing -Wno-psabi"
    sources = ["tests/ops/kernel_outputs.cpp", "tests/ops/emulated_avx512.cpp", "csrc/team.cpp"]
    program = tmp_path / "kernel_outputs"
    command = ["g++", *flags.split(), "-pthread", "-Icsrc", *sources, "-o", program]
    subprocess.run(command, cwd=ROOT, check=True)
    chosen, outputs = run(program)
    assert chosen == "avx512"
    np.testing.assert_array_equal(outputs, avx2_outputs)
