"""The NumPyro distributions over events, their simulation and their augmentation."""
