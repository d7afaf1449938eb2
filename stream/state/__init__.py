"""The stored formats: the binary container, snapshots, their schemas, and migrations."""
