"""Splitting a layer, a prompt or a cache over the ranks of one stage."""
