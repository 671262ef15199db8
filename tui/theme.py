"""The two colour schemes, for Textual's widgets and for the lines that we draw ourselves."""

from rich.style import Style
from textual.color import Color
from textual.theme import Theme


class Ink:
    def __init__(self, name: str, colours: str) -> None:
        back, surface, panel, faint, muted, text, accent, user, good, warn, bad, keyword = colours.split()
        self.faint, self.muted, self.text = Style(color=faint), Style(color=muted), Style(color=text)
        self.accent, self.user, self.keyword = Style(color=accent), Style(color=user), Style(color=keyword)
        self.good, self.warn, self.bad = Style(color=good), Style(color=warn), Style(color=bad)
        self.strong, self.title = Style(color=text, bold=True), Style(color=accent, bold=True)
        self.surface, self.chip = Style(bgcolor=surface), Style(bgcolor=panel)
        self.fault, self.marker = Style(color=bad, underline=True), Style(bold=True)

        def wash(colour: str, share: float) -> Style:
            return Style(bgcolor=Color.parse(back).blend(Color.parse(colour), share).hex)

        # Each band's lowest probability. The underline and the bold tell the bands apart without colour.
        self.bands = (
            (0.9, Style()),
            (0.5, wash(good, 0.22)),
            (0.2, wash(warn, 0.3)),
            (0.05, wash(bad, 0.3) + Style(underline=True)),
            (0.0, wash(bad, 0.55) + Style(underline=True, bold=True)),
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
            background=back,
            surface=surface,
            panel=panel,
            dark=name == "dark",
            variables={
                "text-muted": muted,
                "border-blurred": faint,
                "block-cursor-background": f"{accent} 25%",
                "block-cursor-foreground": text,
                "scrollbar": faint,
                "scrollbar-background": back,
            },
        )

    def band(self, chance: float | None) -> Style:
        return next((style for low, style in self.bands if chance is not None and chance >= low), Style())


INKS = {
    "dark": Ink(
        "dark", "#14161c #1c1f29 #272b3a #3d4358 #868ea3 #dadee8 #5fd0c5 #93aaff #8bd17c #e8c170 #f27983 #c99cf5"
    ),
    "light": Ink(
        "light", "#fbfaf7 #f0eee8 #e4e1d8 #c4c1b6 #676e7c #262a35 #087a73 #3f54c4 #2c7a30 #946200 #c62f3e #8437c0"
    ),
}
