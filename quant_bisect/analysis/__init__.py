"""Measure a pair of models, and say what the measurements mean."""
