"""Generalised linear models: families, a batched Newton solver, and searches on exact deviances."""
