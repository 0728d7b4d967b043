"""Which inputs the margin depends on, by its gradients."""
