"""The stateless commands, which read finite input in one pass."""
