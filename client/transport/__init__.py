"""Deliver requests to a frontend, and exactly one result for each response."""
