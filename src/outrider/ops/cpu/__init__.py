"""The native backend: the C++ kernels of csrc/, driven from Python."""
