"""Coordinate ascent on the ELBO, and draws from its result."""
