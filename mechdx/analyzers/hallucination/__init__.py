"""Whether a reply rests on the image."""
