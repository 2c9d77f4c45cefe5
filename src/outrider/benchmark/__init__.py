"""Measures an engine as it is configured, for `outrider bench`."""
