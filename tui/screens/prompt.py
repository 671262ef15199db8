"""The exact prompt, with its special tokens marked and its cached part set apart."""

from collections.abc import Sequence

from tokenglass.engine.text.preview import Preview
from tokenglass.tui.lines import Line, Part, counted, line, wrap
from tokenglass.tui.screens.page import Page
from tokenglass.tui.session import Session


class PromptView(Page[None]):
    follow = True

    def __init__(self, session: Session, heading: str, preview: Preview) -> None:
        super().__init__(session)
        self.heading, self._preview = heading, preview

    def subheading(self) -> Line:
        ink, preview = self.ink, self._preview
        cached, new = f"┃ {preview.cached:,} cached  ", f"│ {preview.tokens - preview.cached:,} new  "
        return line(f"{preview.tokens:,} of {preview.capacity:,} tokens  ", (cached, ink.user), (new, ink.accent))

    def rows(self, width: int) -> Sequence[Line]:
        ink, preview = self.ink, self._preview
        source: list[tuple[list[Part], set[bool]]] = [([], set())]  # each line's parts, and whether they are cached
        for span in preview.spans:
            style = ink.user if span.cached else ink.text
            for index, piece in enumerate(span.text.split("\n")):
                if index:
                    source[-1][0].append(("↵", ink.faint))
                    source.append(([], set()))
                source[-1][0].append((piece, style + ink.chip + ink.marker if span.special else style))
                source[-1][1].update([span.cached] if piece or "\n" in span.text[-1:] else [])
        note = f"{counted(preview.dropped, 'old message')} no longer fit and are left out."
        rows = [*wrap(width, (note, ink.warn)), ()] if preview.dropped else []
        for parts, cached in source:
            edge = line(("┃ ", ink.user) if True in cached else ("│ ", ink.accent))
            rows += [edge + row for row in wrap(width - 2, *parts)]
        return rows
