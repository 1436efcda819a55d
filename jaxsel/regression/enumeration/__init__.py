"""The risks of all subsets of a regression, computed on the subset lattice."""
