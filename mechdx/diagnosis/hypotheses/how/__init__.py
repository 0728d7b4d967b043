"""How is a failure wrong? Relations of a reply to its gold answer, its prompt, its reference and other runs."""
