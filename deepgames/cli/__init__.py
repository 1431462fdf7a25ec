"""Commands, messages and progress."""
