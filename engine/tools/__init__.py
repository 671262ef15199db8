"""Running the tools of MCP servers. Only a file that the user names on the command line starts one."""
