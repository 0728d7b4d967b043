"""A model's weights under standard names. Each is found by structure, and proved on a short run of the model."""
