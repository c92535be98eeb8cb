"""The E-step for a hidden Markov chain."""
