import json

import pytest

from moe_common.errors import InputError
from moe_runner.chips.chip import CHIP_NAMES, Chip, load_chip

PUBLISHED_FP16_TFLOPS = {
    "910b1": 363.7,
    "910b2": 353.9,
    "910b3": 294.9,
    "910b4": 245.8,
    "a3": 353.9,
    "950pr": 432.5,
    "950dt": 432.5,
}
FP16_FLOPS_PER_CYCLE = 2 * 16**3


@pytest.mark.parametrize("name", CHIP_NAMES)
def test_preset_matches_published_peak_rate(name):
    chip = load_chip(name)
    actual_tflops = chip.cube_cores * chip.clock_mhz * FP16_FLOPS_PER_CYCLE / 1e6
    assert actual_tflops == pytest.approx(PUBLISHED_FP16_TFLOPS[name], abs=0.06)


@pytest.mark.parametrize("name", CHIP_NAMES)
def test_preset_round_trips_through_json(name):
    chip = load_chip(name)
    assert Chip.from_dict(json.loads(json.dumps(chip.to_dict()))) == chip


def test_chip_file_overrides_only_the_listed_keys(tmp_path):
    path = tmp_path / "custom.toml"
    text = 'base = "950pr"\r\ncube_cores = 28\r\n[links]\r\nnode_gbps = 50\r\n[timing]\r\nstall = 1\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    chip = load_chip(str(path))
    base_chip = load_chip("950pr")
    assert chip.name == "custom"
    assert chip.vector_cores == 56
    assert chip.hbm_gbps == base_chip.hbm_gbps
    assert chip.validation == ()
    assert chip.links.node_gbps == 50
    assert chip.links.cross_gbps == base_chip.links.cross_gbps
    assert chip.timing == base_chip.timing._replace(stall=1.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "950"', "base '950' is unknown"),
        ("cube_cores = 28", "lacks arch"),
        ('base = "a3"\ncores = 28', "unknown key 'cores'"),
        ('base = "a3"\ncube_cores = 2.5', "cube_cores = 2.5"),
        ('base = "a3"\nhbm_gbps = nan', "hbm_gbps = nan"),
        ('base = "a3"\nhbm_gbps = 1.6', "hbm_gbps = 1.6 .*GB/s"),
        ('base = "a3"\nhbm_bytes = 64', "hbm_bytes = 64 .*bytes"),
        ('base = "a3"\nclock_mhz = 1.8', "clock_mhz = 1.8 .*MHz"),
        ('base = "a3"\nlinks = 5', r"\[links\] is 5"),
        ('base = "a3"\nlinks = "a4"', "links 'a4' is unknown.*or give a table"),
        ('base = "a3"\n[timing]\nhbm_efficiency = 85', "timing.hbm_efficiency = 85 is out of range"),
    ],
)
def test_load_chip_rejects_invalid_values(tmp_path, text, message):
    path = tmp_path / "invalid.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=f"invalid.toml.*{message}"):
        load_chip(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"base = a3", "invalid TOML.*line 1", id="syntax"),
        pytest.param(b"cube_cores = " + b"9" * 5000, "invalid TOML.*digits", id="long-integer"),
        pytest.param(b"cube_cores = 0x" + b"f" * 5000, "invalid TOML.*digits", id="long-hexadecimal"),
        pytest.param('base = "a3"'.encode("utf-16"), "not UTF-8", id="utf-16"),
    ],
)
def test_load_chip_rejects_unparsable_file(tmp_path, content, message):
    path = tmp_path / "invalid.toml"
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"invalid.toml: {message}"):
        load_chip(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "the file is empty"),
        ('base = "a3"\ncube_cores = "28"', "'28' is a string; give a number without quotes"),
        ('base = "a3"\nhbm_gbps =\N{NO-BREAK SPACE}1400', r"line 2.*hbm_gbps =\\xa01400"),
        (f'base = "a3"\nclock_mhz = {"9" * 400}', "clock_mhz = 9+ is invalid"),
    ],
)
def test_chip_file_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_chip(tmp_path / "chip.toml")


@pytest.mark.parametrize(
    ("chip", "message"),
    [("missing.toml", "does not exist"), (".", "is a directory"), ("910c", "is unknown; choose from 910b1")],
)
def test_missing_chip_error_names_the_cause(chip, message):
    with pytest.raises(InputError, match=message):
        load_chip(chip)


def test_base_preset_is_named_in_any_case(tmp_path):
    (tmp_path / "chip.toml").write_text('base = "950PR"')
    assert load_chip(tmp_path / "chip.toml").cube_cores == 32
