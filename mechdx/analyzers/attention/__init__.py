"""Where attention goes. All of it is observational: attention is not explanation."""
