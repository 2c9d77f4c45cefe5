"""What a family is made from, above the level of a layer."""
