"""The result classes, one in each module."""
