"""The published checkpoints that benchmarks read."""

from pathlib import Path

from huggingface_hub import snapshot_download


def download(model: str) -> Path:
    """The folder of a hub name or a path, with its settings and weights on disk."""
    wanted = ["*.json", "model*.safetensors", "merges.txt"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))
