"""Directions in activation space, and what adding or removing them does."""
