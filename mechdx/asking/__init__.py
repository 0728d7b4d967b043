"""Putting questions to any model, through its replies alone. Nothing here imports torch."""
