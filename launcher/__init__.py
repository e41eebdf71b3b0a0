"""Start and supervise local processes."""
