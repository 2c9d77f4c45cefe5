# On a machine with a GPU. Downloads no model.
gpu-check: .venv/installed .venv/tools
	$(BIN)/python -c "import torch, triton; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(BIN)/python -m pytest tests/cuda -k "not interpreter and not compiles"
	$(BIN)/python benchmarks/gpu.py $(ARGS)
