import pytest

from moe_common.errors import InputError, check_choice, prefix_errors


def test_check_choice_names_the_parameter_the_value_and_the_choices():
    check_choice("--mode", "a", {"a": 1, "b": 2})
    with pytest.raises(InputError, match=r"^--mode 'c' is unknown; choose from a, b, or give a file$"):
        check_choice("--mode", "c", {"a": 1, "b": 2}, hint="give a file")


def test_prefix_errors_adds_a_location_once():
    with pytest.raises(InputError, match=r"^a\.csv: empty$"), prefix_errors("a.csv"), prefix_errors("a.csv"):
        raise InputError("empty")


def test_prefix_errors_leaves_other_value_errors_unchanged():
    with pytest.raises(ValueError, match=r"^internal$"), prefix_errors("a.csv"):
        raise ValueError("internal")
