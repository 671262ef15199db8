"""Planning where a model's layers, its projector and its draft model go, before any of them is loaded."""

from collections.abc import Callable
from typing import NamedTuple

from tokenglass.configs import InputError, Settings
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.native.context import DEFAULT_BATCH
from tokenglass.engine.native.hardware import Device
from tokenglass.engine.worker import companions, offload
from tokenglass.engine.worker.companions import Companions, ProjectorNeeds
from tokenglass.engine.worker.known_projectors import KnownProjectors


class Placement(NamedTuple):
    companions: Companions
    room: list[Device]  # with the memory that the companions leave free
    layers: int  # how many are offloaded


class PlacementPlanner:
    """A chat in text keeps all its layers on the devices, so a projector counts only once images are expected."""

    def __init__(self, header: Callable[[Settings], Header], projectors: KnownProjectors) -> None:
        self._header = header
        self._projectors = projectors
        self._models_with_images: set[str | None] = set()

    def expect_images(self, settings: Settings) -> None:
        self._models_with_images.add(settings.model)

    def place(self, settings: Settings, devices: list[Device]) -> Placement:
        planned = self.place_companions(settings, devices)
        room = planned.room_left(devices)
        return Placement(planned, room, offload.wanted_layers(self._header(settings), room, settings))

    def place_companions(self, settings: Settings, devices: list[Device]) -> Companions:
        header = self._header(settings)
        projector = self._projector_needs(settings)
        try:
            return companions.plan(header, devices, settings, self.draft_header(settings), projector)
        except InputError:  # a draft model that does not load says so when it is opened
            return companions.plan(header, devices, settings, None, projector)

    def companions_key(self, settings: Settings, devices: list[Device]) -> object:
        """A value that changes when the companions would have to be placed anew."""
        if not devices:
            return None
        return self._projector_needs(settings), settings.mmproj_offload, settings.model_draft

    def draft_header(self, settings: Settings) -> Header | None:
        header = self._header(Settings(model=settings.model_draft)) if settings.model_draft else None
        if header and header.is_projector:
            raise InputError(f"-md takes a model, and {header.path.name} is a projector, which goes to --mmproj")
        return header

    def with_micro_batch_for_images(self, settings: Settings) -> Settings:
        """Where a tile must enter in one micro-batch, make that large enough, unless -ub or -b sets a limit."""
        if settings.ubatch or settings.model not in self._models_with_images:
            return settings
        needs = self._projectors.needs(settings)
        if not needs or needs.micro_batch <= DEFAULT_BATCH:
            return settings
        return settings.changed(ubatch=min(needs.micro_batch, settings.batch or needs.micro_batch))

    def _projector_needs(self, settings: Settings) -> ProjectorNeeds | None:
        images_may_come = settings.mmproj or settings.model in self._models_with_images
        return self._projectors.needs(settings) if images_may_come else None
