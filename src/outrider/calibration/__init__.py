"""Quantisation that weighs errors by real activations."""

from outrider.calibration.run import calibrate

__all__ = ["calibrate"]
