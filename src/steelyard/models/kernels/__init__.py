"""Compiled kernels for float32 on x86-64 Linux. Without them, torch does the same work."""
