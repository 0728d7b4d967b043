"""Flax models of DeepMind's `gemma` library, which run as checked copies in the transformers classes."""
