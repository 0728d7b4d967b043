"""Tools for developing mechdx."""
