"""What a comparison found, and its three forms: JSON, Markdown and a web page."""
