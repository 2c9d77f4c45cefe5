"""The one form of quantised weights, and the schemes that map onto it."""
