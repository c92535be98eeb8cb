"""Tests of a user's model, one kind of mistake a file."""
