"""Rows that are not on one device: shards on several, and streams from the host."""
