.PHONY: gpu-check gpu-kernels gpu-models gpu-bench npu-check npu-lower

# On a machine with a GPU. Downloads no model. Most of the tests' time goes on compiling kernels, so
# they run side by side, but for those that measure the card's free memory. Each of the three parts
# can also be run alone, and a part that fails does not stop the next.
ON_GPU := not interpreter and not compiles and not on_npu
SIDE_BY_SIDE := -n auto --maxprocesses 12 --dist worksteal
MODEL_TESTS := tests/ops/cuda/test_cuda_engine.py

gpu-check:
	$(MAKE) --keep-going --jobs 1 gpu-kernels gpu-models gpu-bench

gpu-kernels gpu-models gpu-bench: gpu-present

.PHONY: gpu-present
gpu-present: .venv/installed .venv/tools
	$(BIN)/python -c "import torch, triton; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"

gpu-kernels:
	$(BIN)/python -m pytest tests/ops/cuda --ignore $(MODEL_TESTS) -k "$(ON_GPU)" $(SIDE_BY_SIDE)
	$(BIN)/python -m pytest tests/ops/test_general_ops.py tests/ops/test_recurrence.py -k gpu $(SIDE_BY_SIDE)

gpu-models:
	$(BIN)/python -m pytest $(MODEL_TESTS) -k "$(ON_GPU) and not budget" $(SIDE_BY_SIDE)
	$(BIN)/python -m pytest $(MODEL_TESTS) -k "$(ON_GPU) and budget"
	$(BIN)/python -m pytest tests/models/test_expert_placement.py -k gpus_kernels

gpu-bench:
	$(BIN)/python benchmarks/gpu_kernels.py
	$(BIN)/python benchmarks/gpu.py $(ARGS)
	$(BIN)/python benchmarks/gpu_experts.py

# triton-ascend overwrites Triton's files, and needs an older release than the tests pin. So it has
# an environment of its own, which takes every other package from .venv.
NPU := build/npu
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
TORCH_NPU ?= torch-npu==2.13.0rc1

$(NPU)/compiler: | .venv/installed .venv/tools
	$(BIN)/python -m venv $(NPU)
	$(NPU)/bin/pip install --quiet --no-compile triton==3.6.0
	$(NPU)/bin/pip install --quiet --no-compile --no-deps triton-ascend==3.6.0.post4 \
	    attrs decorator pybind11 pyelftools
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
	    > "$$($(NPU)/bin/python $(SITE))/outrider.pth"
	touch $@

# Needs no NPU and no CANN. SOC=910B3 picks one chip.
npu-lower: $(NPU)/compiler
	$(NPU)/bin/python -m pytest tests/ops/npu/test_npu_lowering.py -k "$(SOC)"

# On a machine with an Ascend card, after CANN's set_env.sh. Downloads no model.
npu-check: $(NPU)/compiler
	$(NPU)/bin/pip install --quiet --no-compile --no-deps $(TORCH_NPU)
	$(NPU)/bin/python -c "import torch, torch_npu; assert torch.npu.is_available(), 'PyTorch sees no NPU'"
	$(NPU)/bin/python -m pytest tests/ops/cuda tests/ops/npu -k "on_npu and not budget" -n 4
	$(NPU)/bin/python -m pytest tests/ops/cuda -k "on_npu and budget"
