"""Rules that mark cases, and the proposers that make them. Nothing here sees more than one `Sample` of the cases."""
