"""Comparing gradchord with baselines: real workers on shaped links, timed to a fixed quality."""
