"""The chat screen, and the full-screen pages and small dialogs that open over it."""
