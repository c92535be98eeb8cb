"""E-steps, one kind of latent variable a file."""
