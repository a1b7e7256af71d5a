"""A chip's published specifications and fitted constants, read from a preset or a user's TOML file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from aicore_kernels.schedule.kernel import ARCHITECTURES, MAX_CORES
from moe_common.errors import InputError, check_choice, prefix_errors
from moe_common.toml import parse_toml
from moe_runner.chips.constants import STEP_TIMINGS, TIMING_BOUNDS, StepTiming, Timing
from moe_runner.chips.links import LINK_PRESETS, Links, is_finite_number

PRESET_DIRECTORY = Path(__file__).parent
CHIP_NAMES = ("910b1", "910b2", "910b3", "910b4", "a3", "950pr", "950dt")
_MIN_VALUES = {
    "hbm_gbps": (20, "GB/s"),
    "l2_gbps": (20, "GB/s"),
    "hbm_bytes": (4096, "bytes"),
    "l2_bytes": (4096, "bytes"),
    "l0c_bytes": (4096, "bytes"),
    "ub_bytes": (4096, "bytes"),
    "clock_mhz": (20, "MHz"),
}
"""Field -> (minimum, unit). A smaller value indicates the wrong unit: TB/s, GiB, KiB or GHz."""


class Validation(NamedTuple):
    """Cross-validated error on one kind of measured row, in percent of the measured time."""

    op: str
    quant: str
    grouped: bool
    rows: int
    median_percent: float
    p90_percent: float


class StepCorrection(NamedTuple):
    """Measured over modelled time of a server's whole steps, as `calibrate` finds it."""

    server: str
    phase: str
    factor: float
    rows: int


_RECORD_LISTS: dict[str, Any] = {"validation": Validation, "step_corrections": StepCorrection}


@dataclass(frozen=True)
class Chip:
    """One device. GB/s are 1e9 bytes per second; buffer sizes are those of one core."""

    name: str
    arch: str
    cube_cores: int
    clock_mhz: float
    hbm_bytes: int
    hbm_gbps: float
    l2_bytes: int
    l2_gbps: float
    core_load_gbps: float
    core_store_gbps: float
    l0c_bytes: int
    ub_bytes: int
    links: Links
    timing: Timing
    step_timing: StepTiming
    fitted_on: str
    """The chip to whose measurements `timing` was fitted."""
    validation: tuple[Validation, ...] = ()
    step_corrections: tuple[StepCorrection, ...] = ()

    def __post_init__(self) -> None:
        if self.arch not in ARCHITECTURES:
            raise InputError(f'arch = {self.arch!r} is unknown; give "950" or "910b" (A2 and A3), in quotes')
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is str and not isinstance(value, str):
                raise InputError(f"{field.name} = {value!r} is not a string; put it in quotes")
            if field.type in (int, float) and isinstance(value, str):
                raise InputError(
                    f"{field.name} = {value!r} is a string; give a number without quotes or units"
                )
            if field.type is int and not (type(value) is int and 0 < value < 2**62):
                raise InputError(f"{field.name} = {value!r} is invalid; give an integer above 0")
            if field.type is float and not (is_finite_number(value) and value > 0):
                raise InputError(f"{field.name} = {value!r} is invalid; give a number above 0")
        for name, (min_value, unit) in _MIN_VALUES.items():
            if getattr(self, name) < min_value:
                raise InputError(f"{name} = {getattr(self, name)} is too small for a chip; give it in {unit}")
        if self.cube_cores > MAX_CORES:
            raise InputError(f"cube_cores = {self.cube_cores} exceeds the limit of {MAX_CORES}")
        for name, value in self.timing._asdict().items():
            min_bound, max_bound = TIMING_BOUNDS[name]
            if not (is_finite_number(value) and min_bound <= value <= max_bound):
                raise InputError(
                    f"timing.{name} = {value!r} is out of range; give {min_bound} to {max_bound}"
                )
        for name, value in self.step_timing._asdict().items():
            min_bound, max_bound = (0.01, 1) if name.endswith("efficiency") else (0, 10**6)
            if not (is_finite_number(value) and min_bound <= value <= max_bound):
                raise InputError(
                    f"step_timing.{name} = {value!r} is out of range; give {min_bound} to {max_bound:,}"
                )
        for entry in self.validation:
            for name in ("rows", "median_percent", "p90_percent"):
                value = getattr(entry, name)
                if not is_finite_number(value):
                    raise InputError(f"validation of {entry.op} has {name} = {value!r}; give a number")
        for correction in self.step_corrections:
            check_choice("the phase of a step correction", correction.phase, ("decode", "prefill"))
            if not (is_finite_number(correction.factor) and correction.factor > 0):
                raise InputError(
                    f"a step correction has factor = {correction.factor!r}; give a number above 0"
                )
        # Compiled code is specialized by type, and TOML reads `3` as an integer.
        object.__setattr__(self, "timing", Timing._make(map(float, self.timing)))

    @property
    def vector_cores(self) -> int:
        return 2 * self.cube_cores

    def to_dict(self) -> dict[str, Any]:
        """Every constant, in the layout of a chip file."""
        record_lists = {name: [entry._asdict() for entry in getattr(self, name)] for name in _RECORD_LISTS}
        return (
            asdict(self)
            | {"timing": self.timing._asdict(), "step_timing": self.step_timing._asdict()}
            | record_lists
        )

    @classmethod
    def from_dict(cls, stored_values: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {
            "validation": [],
            "step_corrections": [],
            "step_timing": {},
            **stored_values,
        }
        _check_keys(values, [field.name for field in fields(cls)], "the chip")
        link_defaults = {field.name: field.default for field in fields(Links) if field.default is not MISSING}
        if isinstance(values["links"], Mapping):
            values["links"] = link_defaults | dict(values["links"])
        _check_keys(values["links"], [field.name for field in fields(Links)], "[links]")
        if isinstance(timing := values["timing"], Mapping):  # format 1 has one efficiency for both
            values["timing"] = {"float_hbm_efficiency": timing.get("hbm_efficiency")} | dict(timing)
        _check_keys(values["timing"], Timing._fields, "[timing]")
        if isinstance(values["step_timing"], Mapping):  # `Chip` rejects an unknown architecture
            defaults = STEP_TIMINGS.get(str(values["arch"]), STEP_TIMINGS["950"])
            values["step_timing"] = defaults._asdict() | dict(values["step_timing"])
        _check_keys(values["step_timing"], StepTiming._fields, "[step_timing]")
        for name, record_type in _RECORD_LISTS.items():
            if not isinstance(values[name], list):
                raise InputError(f"{name} must be a list of tables, as `calibrate` writes it; or omit it")
            for entry in values[name]:
                _check_keys(entry, record_type._fields, f"[[{name}]]")
            values[name] = tuple(record_type(**entry) for entry in values[name])
        values["links"] = Links(**values["links"])
        values["timing"] = Timing(**values["timing"])
        values["step_timing"] = StepTiming(**values["step_timing"])
        return cls(**values)


def load_chip(chip: str | Path | Chip) -> Chip:
    """A preset by name, or a TOML file, which may extend a preset with `base = "910b2"`."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, str) and chip.strip().lower() in CHIP_NAMES:
        return Chip.from_dict(_read_preset(chip.strip().lower()))
    if os.path.isdir(chip):  # noqa: PTH112 (Path raises on a name that is too long)
        raise InputError(f"chip {str(chip)!r} is a directory; give a TOML file")
    if not os.path.exists(chip):  # noqa: PTH110
        if Path(chip).suffix.lower() == ".toml" or Path(chip).parent != Path():
            raise InputError(f"chip file {chip} does not exist; check the path")
        check_choice("chip", str(chip), CHIP_NAMES, hint="give a TOML file")
    with prefix_errors(f"chip file {chip}"):
        return Chip.from_dict(_read_chip_file(Path(chip)))


def _read_preset(name: str) -> dict[str, Any]:
    return _read_chip_file(PRESET_DIRECTORY / f"{name}.toml")


def _read_chip_file(path: Path) -> dict[str, Any]:
    """The file's values, merged over those of its base preset."""
    values = _read_toml(path)
    if not values:
        raise InputError('the file is empty; start with a preset, such as base = "950pr"')
    defaults: dict[str, Any] = {"fitted_on": values.get("name", path.stem)}
    if "base" in values:
        base_name = str(values.pop("base")).strip().lower()
        check_choice("base", base_name, CHIP_NAMES)
        defaults = _read_preset(base_name)
        defaults.pop("validation", None)  # errors measured on the base do not apply to a modified chip
    if isinstance(values.get("links"), str):
        check_choice("links", values["links"], LINK_PRESETS, hint="give a table")
        values["links"] = asdict(LINK_PRESETS[values["links"]])
    for table_name in ("links", "timing", "step_timing"):
        if isinstance(values.get(table_name), dict):
            values[table_name] = defaults.get(table_name, {}) | values[table_name]
    return defaults | {"name": path.stem} | values


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text ({error}); save it as UTF-8") from None


def _check_keys(values: object, expected_keys: Sequence[str], table_name: str) -> None:
    if not isinstance(values, Mapping):
        raise InputError(f"{table_name} is {values!r}; give a table")
    if unknown_keys := [key for key in values if key not in expected_keys]:
        raise InputError(
            f"{table_name} has the unknown key {unknown_keys[0]!r}; its keys are {', '.join(expected_keys)}"
        )
    if missing_keys := [key for key in expected_keys if key not in values]:
        raise InputError(
            f'{table_name} lacks {", ".join(missing_keys)}; add them, or extend a preset: base = "950pr"'
        )
