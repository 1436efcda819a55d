"""Simulation studies on arrays: replicates, checkpoints, summary statistics and the smooth risk."""
