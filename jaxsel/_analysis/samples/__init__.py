"""Calibration of one sample, and estimates with their variances."""
