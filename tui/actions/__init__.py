"""What the commands do. Each takes the chat screen and the text after the command's name."""
