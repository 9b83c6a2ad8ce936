"""Faults under real engines and default settings. docs/performance.md has the figures."""
