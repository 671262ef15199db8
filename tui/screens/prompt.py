"""The exact prompt, with its special tokens marked and its cached part set apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.style import Style

from tokenglass.engine.text.preview import Preview
from tokenglass.tui.formatting import counted
from tokenglass.tui.lines import BLANK, Fragment, Line, line, prefixed, wrap
from tokenglass.tui.screens.page import Page
from tokenglass.tui.session import Session


@dataclass
class _PromptLine:
    """The prompt from one newline to the next."""

    fragments: list[Fragment] = field(default_factory=list)
    has_cached_text: bool = False


class PromptPage(Page[None]):
    FOLLOW_END = True

    def __init__(self, session: Session, heading: str, preview: Preview) -> None:
        super().__init__(session)
        self.heading = heading
        self._preview = preview

    def subheading(self) -> Line:
        preview = self._preview
        return line(
            f"{preview.tokens:,} of {preview.capacity:,} tokens  ",
            (f"┃ {preview.cached:,} cached  ", self.colours.user),
            (f"│ {preview.tokens - preview.cached:,} new  ", self.colours.accent),
        )

    def rows(self, width: int) -> Sequence[Line]:
        """The prompt, with a thick edge beside the lines that are in the cache and a thin one beside the new."""
        colours = self.colours
        rows: list[Line] = []
        if self._preview.dropped:
            warning = f"{counted(self._preview.dropped, 'old message')} no longer fit and are left out."
            rows += wrap(width, (warning, colours.warn))
            rows.append(BLANK)
        for prompt_line in self._prompt_lines():
            edge = ("┃ ", colours.user) if prompt_line.has_cached_text else ("│ ", colours.accent)
            rows += prefixed(line(edge), wrap(width - 2, *prompt_line.fragments))
        return rows

    def _prompt_lines(self) -> list[_PromptLine]:
        """The preview's spans, styled, and cut at the newlines, each of which is shown as a symbol."""
        colours = self.colours
        prompt_lines = [_PromptLine()]
        for span in self._preview.spans:
            style = colours.user if span.cached else colours.text
            if span.special:
                style += colours.highlight + Style(bold=True)
            for index, piece in enumerate(span.text.split("\n")):
                if index > 0:
                    prompt_lines[-1].fragments.append(("↵", colours.faint))
                    prompt_lines.append(_PromptLine())
                prompt_lines[-1].fragments.append((piece, style))
                if span.cached and (piece or span.text.endswith("\n")):
                    prompt_lines[-1].has_cached_text = True
        return prompt_lines
