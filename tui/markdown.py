"""Markdown as lines, cheap enough to redo while a reply streams.

Rich's and Textual's renderers lay out a whole list, table or code block again for each new token. Here finished
blocks and list items are never parsed again, and paragraphs, cells and lines of code are cached.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node
from rich.style import Style

from tokenglass.configs import visible
from tokenglass.tui.lines import Line, Part, cells, fit, hang, line, styled, wrap
from tokenglass.tui.theme import Ink

# HTML stays text, or <think> and List<T> would vanish. So do link definitions.
_INLINE = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
_BLOCKS = MarkdownIt("commonmark", {"html": False, "maxNesting": 100}).enable("table").disable(["inline", "reference"])
_PLAIN = Style()
_EMPHASIS = {"strong": Style(bold=True), "em": Style(italic=True), "s": Style(strike=True), "a": Style(underline=True)}


class Markdown:
    """Renders a text that may grow."""

    def __init__(self, width: int, ink: Ink) -> None:
        self._width, self._ink = width, ink
        self._source, self._lines = "", list[Line]()  # the finished blocks

    def render(self, text: str, growing: bool = False) -> list[Line]:
        if not text.startswith(self._source):
            self._source, self._lines = "", []
        rest = text[len(self._source) :]
        source, rows = rest.split("\n"), list[Line]()
        blocks = list(_flattened(Node(_BLOCKS.parse(visible(rest))).children))
        finished = 0, 0
        for index, block in enumerate(blocks):
            start = block.map[0] if block.map else 0
            if index:
                tight = block.type == "list_item" and source[start - 1].strip()
                rows += [] if tight else [()]
                if start < len(source) - 1:  # until its first line is whole, a block may prove part of the last
                    finished = start, len(rows)
            rows += _block(block, self._width, self._ink, growing and block is blocks[-1])
        whole = self._lines + rows
        self._source += "".join(f"{row}\n" for row in source[: finished[0]])
        self._lines += rows[: finished[1]]
        return whole


def code_blocks(text: str) -> list[str]:
    return [token.content for token in _BLOCKS.parse(text) if token.type in ("fence", "code_block")]


def _flattened(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from node.children if node.type.endswith("_list") else [node]


def _block(node: Node, width: int, ink: Ink, growing: bool) -> Sequence[Line]:
    match node.type:
        case "paragraph":
            return wrap(width, *_inline(node.children[0].content, _PLAIN, ink))
        case "heading":
            return wrap(width, *_inline(node.children[0].content, ink.title if node.tag < "h3" else ink.strong, ink))
        case "fence" | "code_block":
            from tokenglass.tui.code import code_lines

            return code_lines(node.content, node.info.strip().partition(" ")[0], width, ink, growing)
        case "list_item":
            marker = f"{node.info}{node.markup} " if node.info else "• "
            return hang(line((marker, ink.accent)), _children(node, width - len(marker), ink, growing))
        case "blockquote":
            quoted = _children(node, width - 2, ink, growing)
            return [line(("▎ ", ink.faint)) + styled(row, ink.muted) for row in quoted]
        case "table":
            return _table(node, width, ink)
    return [line(("─" * width, ink.faint))]


def _children(node: Node, width: int, ink: Ink, growing: bool) -> list[Line]:
    rows: list[Line] = []
    for child in _flattened(node.children):
        rows += [()] if rows and child.type != "list_item" else []
        rows += _block(child, width, ink, growing)
    return rows


@lru_cache(1024)
def _inline(source: str, base: Style, ink: Ink) -> tuple[Part, ...]:
    parts: list[Part] = []
    styles, target = [base], ""
    for token in _INLINE.parseInline(source)[0].children or ():
        if token.nesting > 0:
            styles.append(styles[-1] + _EMPHASIS[token.tag])
            if token.tag == "a":
                target = "" if token.markup == "autolink" else str(token.attrs["href"])
        elif token.nesting < 0:
            styles.pop()
            parts += [(f" ({target})", ink.muted)] if token.tag == "a" and target else []
        elif token.type == "image":
            parts.append((f"image: {token.content} ({token.attrs['src']})", ink.muted))
        elif token.type == "code_inline":
            parts.append((token.content, styles[-1] + ink.accent + ink.surface))
        else:  # a chat's single newlines are meant, as in a poem
            parts.append(("\n" if token.tag == "br" else token.content, styles[-1]))
    return tuple(parts)


def _table(node: Node, width: int, ink: Ink) -> list[Line]:
    source, styles = [row.children for section in node.children for row in section.children], {"th": ink.strong}
    rows = [tuple(_inline(c.children[0].content, styles.get(c.type, _PLAIN), ink) for c in row) for row in source]
    right = tuple("right" in str(cell.attrs.get("style")) for cell in node.children[0].children[0].children)
    natural = [max(2, *map(_measure, column)) for column in zip(*rows, strict=True)]
    room = width - 3 * (len(natural) - 1)
    most = next((most for most in range(width, 2, -1) if sum(min(each, most) for each in natural) <= room), 2)
    widths = tuple(min(each, most) for each in natural)
    head, *body = (_table_row(row, widths, right, ink) for row in rows)
    return [*head, line(("─┼─".join("─" * each for each in widths), ink.faint)), *(r for row in body for r in row)]


@lru_cache(1024)
def _measure(parts: tuple[Part, ...]) -> int:
    return cells(line(*parts))


@lru_cache(512)
def _table_row(
    row: tuple[tuple[Part, ...], ...], widths: tuple[int, ...], right: tuple[bool, ...], ink: Ink
) -> list[Line]:
    rows = []
    for pieces in zip_longest(*(wrap(each, *cell) for cell, each in zip(row, widths, strict=True)), fillvalue=()):
        joined: Line = ()
        for piece, each, flush in zip(pieces, widths, right, strict=True):
            joined += line((" │ ", ink.faint)) if joined else ()
            joined += line(" " * (each - cells(piece))) + piece if flush else fit(piece, each)
        rows.append(joined)
    return rows
