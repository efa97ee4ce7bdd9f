"""Checks for reasoning-gym's tasks. None of its own scorers is called: some run the reply, and many pay for errors."""
