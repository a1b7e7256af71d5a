import pytest

from benchmarks import time_model
from moe_runner.chips.chip import load_chip


@pytest.fixture(scope="module")
def predictions(data_directory):
    """The published measurements, with cross-validated predictions."""
    return time_model.cross_validate(time_model.read_measurements(data_directory / "measured/kernels.csv"))


def test_cross_validated_error_is_within_bounds(predictions):
    errors = time_model.summarize_errors(predictions, by=lambda _: "all").loc["all"]
    assert errors["rows"] == len(predictions)
    assert errors["median"] <= 6.5
    assert errors["p90"] <= 20


def test_median_error_is_at_most_the_roofline_error_in_every_set(predictions):
    errors = time_model.summarize_errors(predictions, by=time_model.SET_COLUMNS)
    assert (errors["median"] <= errors["roofline_median"]).all()


def test_all_rows_of_a_shape_are_in_one_fold(predictions):
    shapes = predictions.operation.map(lambda operation: (operation.n, operation.k))
    assert predictions.fold.groupby(shapes).nunique().max() == 1


def test_preset_validation_matches_cross_validation(predictions):
    expected_entries = time_model.summarize_chip_validation(predictions[predictions.chip == "910b2"])
    for actual, expected in zip(load_chip("910b2").validation, expected_entries, strict=True):
        assert actual.op == expected.op
        assert actual.quant == expected.quant
        assert actual.grouped == expected.grouped
        assert actual.rows == expected.rows
        if expected.rows >= 30:  # fits differ slightly between CPUs, which shifts the median of few rows
            assert actual.median_percent == pytest.approx(expected.median_percent, abs=1)
