"""How hidden states lie across cases."""
