"""The rubric store."""
