"""The HTML report of `score` and `eval`."""
