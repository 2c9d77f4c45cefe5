"""The step loop: requests and text in, scheduled steps through the pipeline, text out."""
