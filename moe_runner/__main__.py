from moe_runner.cli import run_program

run_program()
