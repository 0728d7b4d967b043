"""What went wrong in a written solution."""
