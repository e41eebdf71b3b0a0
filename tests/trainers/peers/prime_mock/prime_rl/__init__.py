"""A mock of the two parts of prime-rl that stopping a run depends on."""
