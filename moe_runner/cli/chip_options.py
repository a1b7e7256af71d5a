"""Options shared by the commands that estimate times on a chip."""

from typing import Annotated

import typer

_HELP_PANEL = "Chip and kernels"

Chip = Annotated[
    str,
    typer.Option(help="910b1 to 910b4, a3, 950pr, 950dt, or a TOML file.", rich_help_panel=_HELP_PANEL),
]
Quant = Annotated[
    str | None,
    typer.Option(
        help="w8a8 or bf16; w4a8 on a 910B or A3; fp8-block, hif8-block, mxfp8, mxfp4 or w4a8-mx on a 950. "
        "By default fp8-block on a 950, else w8a8.",
        rich_help_panel=_HELP_PANEL,
    ),
]
Capacity = Annotated[
    int | None,
    typer.Option(
        help="Rows of a padded dispatch buffer, which determine the tile size. By default, no padding.",
        rich_help_panel=_HELP_PANEL,
    ),
]
Tile = Annotated[
    str | None,
    typer.Option(
        metavar="MxN",
        help="Override the tile size. It must fit in the accumulator buffer (L0C).",
        rich_help_panel=_HELP_PANEL,
    ),
]
Scheduler = Annotated[
    str,
    typer.Option(
        help="vendor, or balanced: longest tile first, with tail splitting.", rich_help_panel=_HELP_PANEL
    ),
]
KvLayout = Annotated[
    str,
    typer.Option(
        help="Layout of the KV cache that scatter_list writes: BNSD, BSND, or a paged one such as PA_BnBsND.",
        rich_help_panel=_HELP_PANEL,
    ),
]
