"""Find the fastest engine settings that keep the rewards."""
