"""Exact subset search by batched branch and bound."""
