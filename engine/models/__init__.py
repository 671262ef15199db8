"""Find, download, read and convert model files."""
