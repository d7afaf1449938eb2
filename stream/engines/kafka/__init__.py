"""The `kafka` engine: exactly-once processing with Kafka's consumer groups and transactions."""
