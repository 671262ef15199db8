"""A local reply, as calls to llama.cpp that can be made again."""

from tokenglass.diagnostics.compare.divergence import REFERENCE
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.traces.replay import recorded_settings
from tokenglass.engine import Backend, InputError, tiles
from tokenglass.engine.events import MOVE, Step, prefill_steps

SMALL_BATCH = 32  # tokens in each call of the reference
_TOKENS_ONE_BY_ONE = 48  # at the start of the reply, which the reference runs as they were generated


class RecordedCalls:
    """Positions count from the start of the context. `model` is where the recorded file is now."""

    def __init__(self, engine: Backend, recording: Recording, model: str | None) -> None:
        if not recording.remote and not all(token.top for token in recording.tokens):
            raise InputError("that reply's probabilities were not recorded, so there is nothing to compare")
        self.settings = recorded_settings(engine, recording, model, same_file=True)
        assert recording.prompt and recording.prompt.ids and recording.loaded
        self.recording = recording
        self.loaded = recording.loaded
        self.prompt = recording.prompt
        self.prompt_ids = recording.prompt.ids
        self.tokens = self.prompt_ids + (recording.ids or [])
        self.crashed = recording.failure == "crashed"
        self.ended_non_finite = bool(recording.done and recording.done.non_finite)

        self.first = len(self.prompt_ids) - 1  # the position whose logits gave the first token
        last_token_was_run = self.crashed or self.ended_non_finite
        self.last = len(self.tokens) - (1 if last_token_was_run else 2)  # the last position that was to give logits
        if self.last < self.first:
            raise InputError(f"that reply has no token to explain: {recording.error or 'it was stopped'}")

        # The rows of a tile that see each other must share a micro-batch, which then cannot shrink.
        self.can_shrink_batch = all(image.causal for image in self.prompt.images)
        self.reference_settings = self.settings.changed(REFERENCE)
        if self.can_shrink_batch:
            self.reference_settings = self.reference_settings.changed(batch=None, ubatch=SMALL_BATCH)

    def as_recorded(self, last: int, *, fresh: bool, drafts: bool) -> list[Step]:
        """The reply's own calls up to position `last`. On a `fresh` context the whole prompt is prefilled."""
        cached = 0 if fresh else self.prompt.cached or 0
        prefill = prefill_steps(self.prompt_ids, cached, self.prompt.boundaries, len(self.prompt_ids))
        if drafts:
            batches = [batch for batch in self.recording.batches if batch.phase != "prefill" and batch.start <= last]
            decoding = [Step(batch.start, batch.tokens, len(batch.tokens)) for batch in batches]
        else:
            decoding = [Step(at, self.tokens[at : at + 1], 1) for at in range(self.first + 1, last + 1)]
        steps = []
        for step in (*prefill, *decoding):
            if step.start in self.recording.moves:
                steps.append(Step(step.start, [], MOVE))
            steps.append(step)
        return steps

    def in_batches(self, last: int, size: int) -> list[Step]:
        """The same tokens in calls of `size`, but for the start of the reply, which goes one token at a time."""
        tokens = self.tokens[: last + 1]
        prompt_end = tiles.whole_tiles_length(tokens, self.first)
        singles_end = min(last + 1, self.first + _TOKENS_ONE_BY_ONE)
        steps = [Step(at, tokens[at:end], 0) for at, end in tiles.spans(tokens, size, 0, prompt_end)]
        steps += [Step(at, tokens[at:end], 1) for at, end in tiles.spans(tokens, 1, prompt_end, singles_end)]
        for at in range(singles_end, last + 1, size):
            batch = tokens[at : at + size]
            steps.append(Step(at, batch, len(batch)))
        return steps
