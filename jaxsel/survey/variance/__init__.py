"""Variance methods, with their degrees of freedom and intervals."""
