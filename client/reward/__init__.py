"""`RewardClient`, and the rest of what the trainer plug-ins share."""
