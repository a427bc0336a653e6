"""Forecasts, simulated continuations and comparisons of fits."""
