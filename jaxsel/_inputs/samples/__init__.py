"""Validation and conversion of a survey sample's design, weights and options."""
