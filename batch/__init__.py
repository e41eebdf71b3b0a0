"""Run a task over a data set: reading, resuming, evaluation and reports."""
