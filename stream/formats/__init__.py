"""Conversion of bytes to records: parsers, layout inference, and the filters that decide what is a view."""
