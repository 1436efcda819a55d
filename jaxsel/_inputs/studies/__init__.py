"""Validation and conversion of a study's inputs: the population, the designs and the grid of settings."""
