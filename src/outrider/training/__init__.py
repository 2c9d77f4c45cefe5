"""Fitting an EAGLE-3 head to a model, on text that the model writes itself."""
