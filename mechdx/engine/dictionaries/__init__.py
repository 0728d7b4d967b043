"""Sparse autoencoders and transcoders: loading one, measuring its fit to a model, and splicing it in."""
