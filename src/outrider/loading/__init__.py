"""Models as people store them: configs and tensor files."""
