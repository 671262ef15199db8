"""What the worker has learnt of each model's projector, without keeping one loaded."""

from collections.abc import Callable
from pathlib import Path

from tokenglass.configs import InputError, Settings
from tokenglass.engine.events import Notice
from tokenglass.engine.models.gguf.header import Header, read_header
from tokenglass.engine.models.progress import ReportProgress
from tokenglass.engine.models.sources import projectors
from tokenglass.engine.worker.companions import ProjectorNeeds, measure_projector
from tokenglass.engine.worker.stamp import stamp


class KnownProjectors:
    def __init__(
        self, header: Callable[[Settings], Header], progress: ReportProgress, emit: Callable[[Notice], None]
    ) -> None:
        self._header = header
        self._progress = progress
        self._emit = emit
        self._paths: dict[str | None, Path] = {}  # by model
        self._needs: dict[object, ProjectorNeeds | None] = {}

    def find(self, settings: Settings) -> Path:
        """Find, download or convert the model's projector. Raises Unsupported if it has none."""
        known_path = self.known_path(settings)
        if known_path and (settings.mmproj or known_path.exists()):
            return known_path
        path, doubt = projectors.find(settings.model or "", self._header(settings), self._progress)
        self._paths[settings.model] = path
        if doubt:
            self._emit(Notice(doubt))
        return path

    def known_path(self, settings: Settings) -> Path | None:
        """The projector that was given or has been found, if any. This looks for none."""
        return Path(settings.mmproj).expanduser().absolute() if settings.mmproj else self._paths.get(settings.model)

    def needs(self, settings: Settings) -> ProjectorNeeds | None:
        """What a known projector needs. None also if it does not load: the first image then says why."""
        path = self.known_path(settings)
        if not path:
            return None
        key = (stamp([path]), settings.model, settings.image_min_tokens, settings.image_max_tokens, settings.flash_attn)
        if key not in self._needs:
            self._progress("Loading the projector", 0, 0)
            try:
                self._needs[key] = measure_projector(read_header(path), self._header(settings), settings)
            except InputError:
                self._needs[key] = None
        return self._needs[key]
