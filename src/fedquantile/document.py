"""What a result says of itself, as blocks of plain text: for the terminal, `print` and pages."""

import html
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from fedquantile.errors import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_PRINTED_WIDTH = 100


@dataclass(frozen=True)
class Text:
    text: str
    lead: str = ""  # in bold, before the text
    small: bool = False


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Grid:
    """A table. A row of one cell heads the rows below it.

    `kinds` has a letter for each column: (n)ame, (t)ext, (h)ash or (f)igure. Any further columns
    are figures.
    """

    header: Sequence[str]
    kinds: str
    rows: Sequence[Sequence[object]]

    @property
    def columns(self) -> str:
        return self.kinds.ljust(len(self.header), "f")


@dataclass(frozen=True)
class Picture:
    uri: str
    width: int
    height: int
    description: str


@dataclass(frozen=True)
class Gallery:
    """Pictures, which only a page shows."""

    pictures: Sequence[Picture]


@dataclass(frozen=True)
class Fold:
    """Blocks that the reader of a page may open. The terminal leaves them out."""

    title: str
    blocks: Sequence["Block"]


Block: TypeAlias = Text | Heading | Bullets | Grid | Gallery | Fold


def to_console(blocks: Iterable[Block], console: "Console") -> None:
    """Users' text is never read as markup, and cannot steer the terminal."""
    for block in blocks:
        for part in _renderables(block):
            console.print(part, soft_wrap=not console.is_terminal and not isinstance(block, Grid))


def to_text(blocks: Iterable[Block]) -> str:
    from rich.console import Console

    text = io.StringIO()
    to_console(
        blocks, Console(file=text, width=_PRINTED_WIDTH, force_terminal=False, force_jupyter=False)
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def _renderables(block: Block) -> Iterator["RenderableType"]:
    from rich import box, table, text

    def plain(cell: object, style: str = "") -> text.Text:
        return text.Text(printable(cell), style=style)

    match block:
        case Text():
            yield text.Text(" ").join(
                p for p in (plain(block.lead, "bold"), plain(block.text)) if p
            )
        case Heading():
            yield from (plain(""), plain(block.text, "bold"))
        case Bullets():
            yield from (plain(f"- {item}") for item in block.items)
        case Grid():
            grid = table.Table(
                box=box.SIMPLE_HEAD,
                show_header=bool(block.header),
                show_edge=False,
                pad_edge=False,
                collapse_padding=True,
            )
            for name, kind in zip(block.header or block.kinds, block.columns, strict=True):
                grid.add_column(
                    plain(name), justify="right" if kind == "f" else "left", overflow="fold"
                )
            for row in block.rows:
                grid.add_row(*map(plain, row))
            yield grid


def to_html(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_element, blocks))


def to_notebook(blocks: Iterable[Block]) -> str:
    """As `to_html`, where a dollar sign in a name is not to start a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{to_html(blocks)}</div>'


def escaped(value: object) -> str:
    return html.escape(printable(value))


def _element(block: Block) -> str:
    match block:
        case Text():
            lead = f"<strong>{escaped(block.lead)}</strong> " * bool(block.lead)
            size = ' class="small"' * block.small
            return f"<p{size}>{lead}{escaped(block.text)}</p>"
        case Heading():
            return f"<h3>{escaped(block.text)}</h3>"
        case Bullets():
            return f"<ul>{''.join(f'<li>{escaped(item)}</li>' for item in block.items)}</ul>"
        case Grid():
            return f'<div class="scroll" tabindex="0"><table>{"".join(_rows(block))}</table></div>'
        case Gallery():
            return f'<div class="gallery">{"".join(map(_figure, block.pictures))}</div>'
        case Fold():
            title = f"<summary>{escaped(block.title)}</summary>"
            return f"<details>{title}\n{to_html(block.blocks)}\n</details>"


def _rows(grid: Grid) -> Iterator[str]:
    kinds = grid.columns
    if grid.header:
        names = zip(grid.header, kinds, strict=True)
        heads = (f'<th scope="col" class="{kind}">{escaped(name)}</th>' for name, kind in names)
        yield f"<thead><tr>{''.join(heads)}</tr></thead>\n"
    yield "<tbody>\n"
    for row in grid.rows:
        if len(row) == 1 < len(kinds):
            yield f'<tr><th scope="rowgroup" colspan="{len(kinds)}">{escaped(row[0])}</th></tr>\n'
        else:
            start = '<tr class="continued">' if row[0] == "" else "<tr>"
            yield f"{start}{''.join(map(_cell, row, kinds))}</tr>\n"
    yield "</tbody>"


def _cell(cell: object, kind: str) -> str:
    length = len(str(cell))
    kind = "t" if kind == "n" and length > 32 else kind
    return f'<td class="{kind}{" long" * (length > 40)}">{escaped(cell)}</td>'


def _figure(picture: Picture) -> str:
    wide = ' class="wide scroll" tabindex="0"' * (picture.width > 600)
    size = f'width="{picture.width}" height="{picture.height}"'
    return (
        f'<figure{wide}><img alt="{escaped(picture.description)}" {size} '
        f'src="{picture.uri}"></figure>'
    )
