"""From a checkpoint to a model that runs on a backend."""
