"""Drafters, and the choice of how much to draft."""
