"""Graph in, Triton source and a plan of launches out."""
