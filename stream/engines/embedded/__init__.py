"""The embedded engine: files or standard input in, a directory of outputs out."""
