"""Recipes and datasets, in plain PyTorch."""
