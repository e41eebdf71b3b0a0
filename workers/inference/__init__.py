"""Calls to model servers: replicas, routing, health and retries."""
