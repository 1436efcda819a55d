"""Bayesian model averaging: priors, exact sums over the subset lattice, and MCMC over models."""
