"""Delivery of live alerts to external services: configuration, one attempt per service, and retries."""
