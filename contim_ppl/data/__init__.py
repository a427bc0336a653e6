"""Event containers, and the readers that fill them."""
