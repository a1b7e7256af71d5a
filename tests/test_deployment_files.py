"""The files that state how the package is installed and deployed agree with the package."""

import shlex
import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_rayjob_command_is_accepted(cli):
    entrypoint = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]["entrypoint"]
    program, *arguments = shlex.split(entrypoint)
    assert program in PYPROJECT["project"]["scripts"]
    arguments[arguments.index("--out") + 1] = "run"
    result = cli(*arguments, "--execute", 0)
    assert result.exit_code == 0, result.stderr


def test_dockerfile_copies_every_package():
    lines = (ROOT / "deploy/Dockerfile").read_text().splitlines()
    copied_paths = {path for line in lines if line.startswith("COPY ") for path in line.split()[1:-1]}
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {Path(package).parts[0] for package in packages} <= copied_paths


def test_oldest_constraints_are_the_lower_bounds():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    versions = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, PYPROJECT["project"]["dependencies"]):
        [lower_bound] = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        assert Version(versions[requirement.name]) == Version(lower_bound), requirement.name
