"""Turns draws of the sites into a fit, and judges them."""
