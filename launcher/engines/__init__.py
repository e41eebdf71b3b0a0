"""Install, start and supervise vLLM engines."""
