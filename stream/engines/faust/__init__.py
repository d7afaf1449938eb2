"""The `faust` engine: exact counts and at-least-once outputs inside a Faust app."""
