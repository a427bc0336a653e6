"""Readers of files. They import the containers, and no container imports them."""
