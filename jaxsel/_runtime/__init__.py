"""Execution of array code: the NumPy and JAX engines, devices, threads, batch sizes and compiled programs."""
