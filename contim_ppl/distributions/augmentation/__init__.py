"""The paper's Pólya-Gamma augmentation, as NumPyro distributions and a handler."""
