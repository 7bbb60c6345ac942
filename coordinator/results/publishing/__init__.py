"""Sending a job's model and metrics to other services as it trains."""
