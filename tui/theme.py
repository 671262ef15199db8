"""The two colour schemes, for Textual's widgets and for the lines that we draw ourselves."""

from typing import NamedTuple

from rich.style import Style
from textual.color import Color
from textual.theme import Theme


class ProbabilityBand(NamedTuple):
    """How tokens are drawn from the probability `lowest` up to the next band."""

    lowest: float
    style: Style


class ColourScheme:
    """One set of colours, as Rich styles for our own lines and as a `theme` for Textual's widgets."""

    def __init__(
        self,
        name: str,
        *,
        background: str,
        surface: str,
        panel: str,
        faint: str,
        muted: str,
        text: str,
        accent: str,
        user: str,
        good: str,
        warn: str,
        bad: str,
        keyword: str,
    ) -> None:
        self.faint = Style(color=faint)
        self.muted = Style(color=muted)
        self.text = Style(color=text)
        self.accent = Style(color=accent)
        self.user = Style(color=user)
        self.keyword = Style(color=keyword)
        self.good = Style(color=good)
        self.warn = Style(color=warn)
        self.bad = Style(color=bad)
        self.strong = Style(color=text, bold=True)
        self.title = Style(color=accent, bold=True)
        self.surface = Style(bgcolor=surface)
        self.highlight = Style(bgcolor=panel)
        self.fault = Style(color=bad, underline=True)

        def tinted_background(colour: str, strength: float) -> Style:
            return Style(bgcolor=Color.parse(background).blend(Color.parse(colour), strength).hex)

        # The underline and the bold tell the bands apart without colour.
        self.bands = (
            ProbabilityBand(0.9, Style()),
            ProbabilityBand(0.5, tinted_background(good, strength=0.22)),
            ProbabilityBand(0.2, tinted_background(warn, strength=0.3)),
            ProbabilityBand(0.05, tinted_background(bad, strength=0.3) + Style(underline=True)),
            ProbabilityBand(0.0, tinted_background(bad, strength=0.55) + Style(underline=True, bold=True)),
        )
        self.theme = Theme(
            f"tokenglass-{name}",
            primary=accent,
            secondary=user,
            accent=accent,
            success=good,
            warning=warn,
            error=bad,
            foreground=text,
            background=background,
            surface=surface,
            panel=panel,
            dark=name == "dark",
            variables={
                "text-muted": muted,
                "border-blurred": faint,
                "block-cursor-background": f"{accent} 25%",
                "block-cursor-foreground": text,
                "scrollbar": faint,
                "scrollbar-background": background,
            },
        )

    def for_probability(self, probability: float | None) -> Style:
        """The style of a token that had this probability. An unknown probability gets no style."""
        if probability is not None:
            for band in self.bands:
                if probability >= band.lowest:
                    return band.style
        return Style()

    def for_log_level(self, level: str, ordinary: Style) -> Style:
        """The style of a line of llama.cpp's log: warnings and errors stand out from the `ordinary` lines."""
        return {"warn": self.warn, "error": self.bad}.get(level, ordinary)


SCHEMES = {
    "dark": ColourScheme(
        "dark",
        background="#14161c",
        surface="#1c1f29",
        panel="#272b3a",
        faint="#3d4358",
        muted="#868ea3",
        text="#dadee8",
        accent="#5fd0c5",
        user="#93aaff",
        good="#8bd17c",
        warn="#e8c170",
        bad="#f27983",
        keyword="#c99cf5",
    ),
    "light": ColourScheme(
        "light",
        background="#fbfaf7",
        surface="#f0eee8",
        panel="#e4e1d8",
        faint="#c4c1b6",
        muted="#676e7c",
        text="#262a35",
        accent="#087a73",
        user="#3f54c4",
        good="#2c7a30",
        warn="#946200",
        bad="#c62f3e",
        keyword="#8437c0",
    ),
}
