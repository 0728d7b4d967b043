"""What a judge model says of each case."""
