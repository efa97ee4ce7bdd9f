"""Everything that is decided before weights load: the run's plan, whether it can resume, and its memory and disk."""
