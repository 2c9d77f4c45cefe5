"""The OpenAI protocol over HTTP. Start reading at `app.py`."""
