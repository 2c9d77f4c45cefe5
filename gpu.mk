# On a machine with a GPU. Downloads no model. Most of the tests' time goes on compiling kernels, so
# they run side by side, but for those that measure the card's free memory.
GPU_TESTS := not interpreter and not compiles

gpu-check: .venv/installed .venv/tools
	$(BIN)/python -c "import torch, triton; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(BIN)/python -m pytest tests/ops/cuda -k "$(GPU_TESTS) and not budget" -n auto --maxprocesses 12
	$(BIN)/python -m pytest tests/ops/cuda -k budget
	$(BIN)/python benchmarks/gpu_kernels.py
	$(BIN)/python benchmarks/gpu.py $(ARGS)
