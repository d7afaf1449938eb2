"""The web page, the HTTP API and the Prometheus metrics."""
