"""Sampling a live model's Python stacks."""
