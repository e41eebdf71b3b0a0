"""The small model behind `--local`."""
