"""One module for each released format version, which converts it to the next."""
