"""Markov chains, alone or under NumPyro's MCMC."""
