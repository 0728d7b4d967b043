"""What happens to the answer when the input is changed."""
