"""Selection of a single model: the procedure, the fitter interface, cross-validation and resampling."""
