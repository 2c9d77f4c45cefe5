"""Quantisation that weighs errors by real activations."""

from outrider.calibration.budget import ALLOWANCE
from outrider.calibration.run import calibrate

__all__ = ["ALLOWANCE", "calibrate"]
