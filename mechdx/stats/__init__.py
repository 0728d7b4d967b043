"""Numbers to intervals and tests. Nothing here imports torch."""
