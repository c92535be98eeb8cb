"""Normal factors behind each row: x = mean + loadings z + noise."""
