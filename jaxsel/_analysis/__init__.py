"""Computations on named data. They return plain outcomes, which `results` formats."""
