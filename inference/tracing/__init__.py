"""Reads a NumPyro program, and proves which update each of its sites may have."""
