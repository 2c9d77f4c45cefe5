"""Starting the ranks on every machine, and bringing back those that are lost."""
