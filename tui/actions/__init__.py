"""What the slash commands do.

An action takes the chat screen and the text after the command's name, and refuses by raising InputError. A `suggest_`
function takes the argument typed so far and the session, and gives the arguments to offer, each with its help.
"""
