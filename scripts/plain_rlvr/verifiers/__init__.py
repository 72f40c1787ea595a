"""The built-in rewards. Each has a command in scripts/ that makes it a reward file. None imports torch."""
