"""Inference engines: coordinate ascent and Gibbs sampling on traced programs."""
