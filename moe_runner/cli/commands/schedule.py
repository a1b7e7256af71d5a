from typing import Annotated

import typer

from moe_common.errors import check_choice
from moe_runner.cli import chip_options
from moe_runner.console import create_stdout_console, print_note


def run_command(
    group_list: Annotated[str, typer.Option(help="Such as 300,0,40; a type 2 list is written 2:64,0:32.")],
    n: Annotated[int, typer.Option(help="Columns of each weight.")],
    k: Annotated[int, typer.Option(help="Rows of each weight.")],
    group_list_type: Annotated[int, typer.Option(help="0 cumulative, 1 sizes, 2 expert:size pairs.")] = 1,
    chip: chip_options.Chip = "950pr",
    cores: Annotated[int | None, typer.Option(help="Override the chip's cube core count.")] = None,
    quant: chip_options.Quant = None,
    capacity: chip_options.Capacity = None,
    tile: chip_options.Tile = None,
    scheduler: chip_options.Scheduler = "vendor",
    weight_layout: Annotated[
        str | None, typer.Option(help="KN, NK, KN-NZ or NK-NZ, instead of the mode's default.")
    ] = None,
    out_dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, int8 or int32.")] = "bf16",
    tuning_config: Annotated[
        int, typer.Option(help="An expert's expected row count (910B only); 0 is unset.")
    ] = 0,
    split_k: Annotated[
        int | None, typer.Option(metavar="M", help="The groups split K, and each group's output has M rows.")
    ] = None,
    table_format: Annotated[
        str, typer.Option("--format", help="picture, or the tile table as csv, json or markdown.")
    ] = "picture",
) -> None:
    """Show which core computes which tile of one grouped matmul."""
    check_choice("--format", table_format, ("picture", "csv", "json", "markdown"))
    from moe_runner.reports.schedule_diagram import draw_launch
    from moe_runner.reports.tabular import write_table
    from moe_runner.timing.scheduled_matmul import schedule

    launch = schedule(
        group_list,
        n,
        k,
        group_list_type=group_list_type,
        chip=chip,
        cores=cores,
        quant=quant,
        capacity=capacity,
        tile=tile,
        scheduler=scheduler,
        weight_layout=weight_layout,
        out_dtype=out_dtype,
        tuning_config=tuning_config,
        split_k=split_k,
    )
    for note in launch.notes:
        print_note(note)
    if table_format == "picture":
        create_stdout_console().print(draw_launch(launch), soft_wrap=True)
    else:
        write_table(launch.tiles, table_format)
