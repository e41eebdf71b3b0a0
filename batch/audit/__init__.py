"""Analyse a reward log."""
