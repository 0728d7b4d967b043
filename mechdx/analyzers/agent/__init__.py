"""What went wrong in an agent's run."""
