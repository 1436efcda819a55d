"""Exact counts over a candidate set whose risk matrix does not fit in memory."""
