"""What a fit holds, what is derived from it once, and its file format."""
