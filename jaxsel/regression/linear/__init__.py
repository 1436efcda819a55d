"""Least-squares kernels: the QR factor, subset fits and the sweep operator."""
