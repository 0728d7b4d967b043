"""What hidden states say, read as words."""
