"""Causal interventions on open models."""
