"""Users' files, frames and lists, as cases. Nothing here imports torch."""

from mechdx.readers.cases import read_cases

__all__ = ["read_cases"]
