"""Read a data set as examples."""
