"""Simulation studies and penalty tuning on a named population."""
