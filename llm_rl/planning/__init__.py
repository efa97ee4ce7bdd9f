"""All that is decided before weights load: the run's plan, memory and disk."""
