"""Test whether two result files give the same rewards."""
