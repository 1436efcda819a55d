"""Exact and greedy searches for the best least-squares models."""
