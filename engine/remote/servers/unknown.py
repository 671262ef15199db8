"""A server that is none of those in the table."""

from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.servers.llama_server import LLAMA_SERVER
from tokenglass.engine.remote.servers.server import Server


class UnknownServer(Server):
    """It is sent llama-server's fields, and the user is told that it may ignore them."""

    name = "this server"
    is_known = False
    fields = LLAMA_SERVER.fields
    other_samplers = LLAMA_SERVER.other_samplers
    cache_bypass = LLAMA_SERVER.cache_bypass

    def grammar_fields(self, grammar: str) -> Record:
        return LLAMA_SERVER.grammar_fields(grammar)


UNKNOWN_SERVER = UnknownServer()
