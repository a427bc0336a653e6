"""Explains, checks, plots and saves a fit. `methods` gives `Fit` its share of all that."""
