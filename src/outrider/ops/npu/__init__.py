"""Ascend NPUs: the kernels of `ops.cuda`, compiled by triton-ascend, and what differs there."""
