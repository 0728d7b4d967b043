"""What is asked and what is answered: cases, models, analyzers and results. Nothing here imports torch."""
