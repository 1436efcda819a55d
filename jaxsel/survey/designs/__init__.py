"""Sampling designs and the `Sample` type that they return."""
