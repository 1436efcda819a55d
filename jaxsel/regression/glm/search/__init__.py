"""Exact and greedy subset searches for generalised linear models."""
