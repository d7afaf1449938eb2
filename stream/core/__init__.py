"""Types and small functions that every other package of the stream layer shares."""
