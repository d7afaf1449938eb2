"""From records to counts by page and bucket, and the rules of event time."""
