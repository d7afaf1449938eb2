"""From counts to model state, and the interfaces through which other packages read it."""
