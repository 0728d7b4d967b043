"""The demo's cases, which the first notebook uses too."""

from pathlib import Path

MODEL = "openai-community/gpt2"

IOI = Path(__file__).parent / "data" / "ioi.csv"
"""Sixteen pairs in the style of the indirect-object task of Wang et al. 2023, written for this package."""
