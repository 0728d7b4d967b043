"""From failing cases to a confirmed cause and a tested remedy."""
