"""Whether Outrider works on this machine's GPU. docs/troubleshooting.md says how to run it.

Without a network, run `pytest tests/gpu`: it needs only the `test-gpu` extra. Checks that fill the
card or read its free memory need a card with memory of its own, so not Apple's, Intel's or an APU.
"""
