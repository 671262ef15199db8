"""Other runtimes, over HTTP.

`apis/` has the wire formats and `servers/` the servers. Code elsewhere asks those objects what they can do, and never
which one it faces. `endpoint` sends Tokenglass's own requests, `bodies` reads other clients', and `reader` reads every
response.
"""
