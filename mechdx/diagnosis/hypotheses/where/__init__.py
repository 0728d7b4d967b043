"""Where does the model fail? Conditions on the input, tested against the failure rate elsewhere."""
