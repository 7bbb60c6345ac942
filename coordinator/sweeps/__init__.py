"""Running sweeps: sampling a search's trials, pruning unpromising ones, and ranking the results."""
