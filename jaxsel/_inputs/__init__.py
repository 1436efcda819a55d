"""Checks that turn named data and options into the arrays that the array layer takes."""
