"""Models that are only called, never opened. Installed as `mechdx.blackbox`; nothing here imports torch."""
