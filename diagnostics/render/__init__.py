"""Tables, charts and Markdown."""
