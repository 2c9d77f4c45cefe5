"""The engine's options, and the settings nested in them."""
