"""The ops in plain PyTorch: their readable definition, and the oracle for other backends."""
