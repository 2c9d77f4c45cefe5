"""From messages to a prompt, and from the model's text to a reply. Start at turn.py."""
