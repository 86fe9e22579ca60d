"""Render results for the terminal and as JSON. Nothing here computes a figure."""
