"""Repairs that are fitted to the discovery half. `diagnosis.remedy_trials` tests them like any other remedy."""
