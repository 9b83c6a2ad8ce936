"""Prompt caches that have left their engine: in memory, on disk, or on the way to a host."""
