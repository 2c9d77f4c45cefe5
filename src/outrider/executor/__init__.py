"""A model cut into stages, each in a process of its own."""
