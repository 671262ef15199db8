"""Markdown as lines, cheap enough to redo while a reply streams.

Rich's and Textual's renderers lay out a whole list, table or code block again for each new token. Here finished
blocks and list items are never parsed again, and paragraphs, cells and lines of code are cached.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from rich.style import Style

from tokenglass.configs import visible
from tokenglass.tui.lines import (
    BLANK,
    Fragment,
    Line,
    divider,
    fit,
    hanging_indent,
    line,
    styled,
    width_of,
    wrap,
)
from tokenglass.tui.theme import ColourScheme

InlineText = tuple[Fragment, ...]

# HTML stays text, or <think> and List<T> would vanish. So do link definitions, which the rule "reference" would take.
_INLINE_PARSER = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
_BLOCK_PARSER.enable("table").disable(["inline", "reference"])

_PLAIN = Style()
_TAG_STYLES = {
    "strong": Style(bold=True),
    "em": Style(italic=True),
    "s": Style(strike=True),
    "a": Style(underline=True),
}
_COLUMN_SEPARATOR = " │ "
_MIN_COLUMN_WIDTH = 2


class MarkdownRenderer:
    """Renders a text that may grow, and keeps the rows of the blocks that more text cannot change."""

    def __init__(self, width: int, colours: ColourScheme) -> None:
        self._width = width
        self._colours = colours
        self._finished_text = ""
        self._finished_rows: list[Line] = []

    def render(self, text: str, *, growing: bool = False) -> list[Line]:
        """The rows of the whole text. `growing` says that more is coming to its last block."""
        if not text.startswith(self._finished_text):
            self._finished_text = ""
            self._finished_rows = []
        tail = text[len(self._finished_text) :]
        source_lines = tail.split("\n")
        tree = SyntaxTreeNode(_BLOCK_PARSER.parse(visible(tail)))
        blocks = list(_blocks_in(tree))

        rows: list[Line] = []
        finished_line_count = 0
        finished_row_count = 0
        for index, block in enumerate(blocks):
            if index > 0:
                first_line = block.map[0] if block.map else 0
                in_tight_list = block.type == "list_item" and source_lines[first_line - 1].strip()
                if not in_tight_list:
                    rows.append(BLANK)
                # Until its first line is whole, a block may still prove to be part of the one before it.
                if first_line < len(source_lines) - 1:
                    finished_line_count = first_line
                    finished_row_count = len(rows)
            rows += _block_rows(block, self._width, self._colours, growing and block is blocks[-1])

        all_rows = self._finished_rows + rows
        self._finished_text += "".join(f"{source_line}\n" for source_line in source_lines[:finished_line_count])
        self._finished_rows += rows[:finished_row_count]
        return all_rows


def code_blocks(text: str) -> list[str]:
    """The code in each fenced or indented block."""
    return [token.content for token in _BLOCK_PARSER.parse(text) if token.type in ("fence", "code_block")]


def _blocks_in(parent: SyntaxTreeNode) -> Iterator[SyntaxTreeNode]:
    """The node's children, with each item of a list as a block of its own."""
    for node in parent.children:
        if node.type in ("bullet_list", "ordered_list"):
            yield from node.children
        else:
            yield node


def _block_rows(node: SyntaxTreeNode, width: int, colours: ColourScheme, growing: bool) -> Sequence[Line]:
    """One block as rows of at most `width` cells."""
    match node.type:
        case "paragraph":
            return wrap(width, *_inline_text(node.children[0].content, _PLAIN, colours))
        case "heading":
            style = colours.title if node.tag in ("h1", "h2") else colours.strong
            return wrap(width, *_inline_text(node.children[0].content, style, colours))
        case "fence" | "code_block":
            from tokenglass.tui.code import code_lines

            language = node.info.strip().partition(" ")[0]
            return code_lines(node.content, language, width, colours, growing)
        case "list_item":
            number = node.info  # empty in a list of bullets
            marker = f"{number}{node.markup} " if number else "• "
            body = _nested_rows(node, width - len(marker), colours, growing)
            return hanging_indent(line((marker, colours.accent)), body)
        case "blockquote":
            edge = line(("▎ ", colours.faint))
            body = _nested_rows(node, width - 2, colours, growing)
            return [edge + styled(row, colours.muted) for row in body]
        case "table":
            return _table_rows(node, width, colours)
        case _:  # a horizontal rule
            return [divider(width, colours)]


def _nested_rows(parent: SyntaxTreeNode, width: int, colours: ColourScheme, growing: bool) -> list[Line]:
    rows: list[Line] = []
    blocks = list(_blocks_in(parent))
    for block in blocks:
        if rows and block.type != "list_item":
            rows.append(BLANK)
        rows += _block_rows(block, width, colours, growing and block is blocks[-1])
    return rows


@lru_cache(1024)
def _inline_text(source: str, base_style: Style, colours: ColourScheme) -> InlineText:
    """The text of a paragraph, a heading or a cell, with its emphasis, links and inline code styled."""
    fragments: list[Fragment] = []
    style_stack = [base_style]
    link_target = ""
    for token in _INLINE_PARSER.parseInline(source)[0].children or ():
        style = style_stack[-1]
        if token.nesting > 0:  # an opening tag
            style_stack.append(style + _TAG_STYLES[token.tag])
            if token.tag == "a":  # an autolink's text is already its target
                link_target = "" if token.markup == "autolink" else str(token.attrs["href"])
        elif token.nesting < 0:  # a closing tag
            style_stack.pop()
            if token.tag == "a" and link_target:
                fragments.append((f" ({link_target})", colours.muted))
        elif token.type == "image":
            fragments.append((f"image: {token.content} ({token.attrs['src']})", colours.muted))
        elif token.type == "code_inline":
            fragments.append((token.content, style + colours.accent + colours.surface))
        elif token.tag == "br":  # soft breaks too: a chat's single newlines are meant, as in a poem
            fragments.append(("\n", style))
        else:
            fragments.append((token.content, style))
    return tuple(fragments)


def _table_rows(table: SyntaxTreeNode, width: int, colours: ColourScheme) -> list[Line]:
    """A table with a divider under its header. Cells wrap where it would be wider than `width`."""
    row_nodes = []
    for section in table.children:  # the head, and the body if there is one
        row_nodes += section.children
    records = [tuple(_cell_text(cell, colours) for cell in row.children) for row in row_nodes]
    right_aligned = tuple("right" in str(cell.attrs.get("style")) for cell in row_nodes[0].children)
    widths = _column_widths(records, width)

    header, *body = records
    rows = list(_record_rows(header, widths, right_aligned, colours))
    rows.append(line(("─┼─".join("─" * column_width for column_width in widths), colours.faint)))
    for record in body:
        rows += _record_rows(record, widths, right_aligned, colours)
    return rows


def _cell_text(cell: SyntaxTreeNode, colours: ColourScheme) -> InlineText:
    style = colours.strong if cell.type == "th" else _PLAIN
    return _inline_text(cell.children[0].content, style, colours)


def _column_widths(records: list[tuple[InlineText, ...]], table_width: int) -> tuple[int, ...]:
    """Each column as wide as its widest cell, up to the largest limit under which the table fits."""
    columns = zip(*records, strict=True)
    natural_widths = [max(_MIN_COLUMN_WIDTH, *map(_unwrapped_width, column)) for column in columns]
    available = table_width - len(_COLUMN_SEPARATOR) * (len(natural_widths) - 1)
    for limit in range(table_width, _MIN_COLUMN_WIDTH, -1):
        widths = tuple(min(natural, limit) for natural in natural_widths)
        if sum(widths) <= available:
            return widths
    return (_MIN_COLUMN_WIDTH,) * len(natural_widths)


@lru_cache(1024)
def _unwrapped_width(text: InlineText) -> int:
    return width_of(line(*text))


@lru_cache(512)
def _record_rows(
    cells: tuple[InlineText, ...], widths: tuple[int, ...], right_aligned: tuple[bool, ...], colours: ColourScheme
) -> list[Line]:
    """One row of a table, which takes as many rows of the screen as its tallest cell."""
    wrapped_cells = [wrap(width, *cell) for cell, width in zip(cells, widths, strict=True)]
    rows = []
    for pieces in zip_longest(*wrapped_cells, fillvalue=BLANK):
        row = BLANK
        for piece, width, align_right in zip(pieces, widths, right_aligned, strict=True):
            if row:
                row += line((_COLUMN_SEPARATOR, colours.faint))
            if align_right:
                row += line(" " * (width - width_of(piece))) + piece
            else:
                row += fit(piece, width)
        rows.append(row)
    return rows
