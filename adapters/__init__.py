"""Where things are in each architecture and runtime. Installed as `mechdx.adapters`."""
