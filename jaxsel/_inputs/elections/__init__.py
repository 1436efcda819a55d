"""Validation of the voters, candidates and rules of `elect` and `vote`."""
