"""LM Studio."""

from tokenglass.engine.remote.servers.server import Server, extension_fields


class LmStudio(Server):
    name = "LM Studio"
    owner = "organization_owner"
    fields = extension_fields("top_k", "repeat_penalty")


LM_STUDIO = LmStudio()
