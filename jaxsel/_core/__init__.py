"""Errors, file writing and progress display, which every layer may import."""
