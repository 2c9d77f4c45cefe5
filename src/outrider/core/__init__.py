"""The nouns that all parts share: request, span, step and batch."""
