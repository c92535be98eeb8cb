"""What follows a fit."""
