from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import COUNTS, MODEL, TOKEN_ROUTES

TOTALS = COUNTS.sum(axis=0)
EXPERT_IDS = TOKEN_ROUTES[:, 0]


def format_matrix(array, header=False, index=False):
    return pd.DataFrame(array).to_csv(header=header, index=index)


@pytest.mark.parametrize("model", [MODEL, None], ids=["model", "no model"])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("header", [False, True])
def test_pandas_header_and_index_are_not_counts(load_files, header, index, model):
    trace = load_files(
        {"t.csv": format_matrix(TOTALS, header, index)}, model, kind="counts", allow_summed=True
    )
    np.testing.assert_array_equal(trace.totals, TOTALS)


@pytest.mark.parametrize("has_header", [False, True])
def test_layer_count_settles_a_first_row_with_the_same_total(load_files, has_header):
    counts = np.stack([np.roll(np.arange(8), shift) for shift in (0, 3, 5)])
    files = {"t.csv": format_matrix(counts, has_header)}
    trace = load_files(
        files, replace(MODEL, layers=3, moe_layers=(0, 1, 2)), kind="counts", allow_summed=True
    )
    np.testing.assert_array_equal(trace.totals, counts)
    with pytest.raises(InputError, match="could be data or the header"):
        load_files(files, None, kind="counts", allow_summed=True)


@pytest.mark.parametrize(("prefix", "token_count"), [("#", 30), ("#\n", 31)])
def test_first_route_0_1_is_rejected_until_it_is_marked(load_files, prefix, token_count):
    text = format_matrix(EXPERT_IDS, header=True)
    with pytest.raises(InputError, match="the first row, 0,1, could be data or the header"):
        load_files({"t.csv": text}, kind="ids", allow_summed=True)
    assert len(load_files({"t.csv": prefix + text}, kind="ids", allow_summed=True).routes) == token_count


@pytest.mark.parametrize("model", [MODEL, None], ids=["model", "no model"])
@pytest.mark.parametrize("header", [False, True])
def test_pandas_index_is_not_an_id(load_files, header, model):
    trace = load_files(
        {"t.csv": format_matrix(EXPERT_IDS, header, index=True)}, model, kind="ids", allow_summed=True
    )
    np.testing.assert_array_equal(trace.routes[:, 0], np.sort(EXPERT_IDS))


def test_axes_option_applies_to_a_matrix(load_files):
    trace = load_files(
        {"t.csv": format_matrix(COUNTS[:, 0], header=True)}, kind="counts", axes="steps,experts"
    )
    np.testing.assert_array_equal(trace.counts, COUNTS[:, :1])


@pytest.mark.parametrize("prefix", ["Load per layer\n\n", "sep=,\n", "# model: tiny\n"])
@pytest.mark.parametrize("header", [False, True])
def test_titles_and_comments_are_skipped(load_files, prefix, header):
    trace = load_files({"t.csv": prefix + format_matrix(TOTALS, header)}, kind="counts", allow_summed=True)
    np.testing.assert_array_equal(trace.totals, TOTALS)


def test_spreadsheet_error_is_not_a_comment(load_files):
    with pytest.raises(InputError, match="line 1: column 1 '#DIV/0!' is not a number"):
        load_files({"t.csv": "#DIV/0!,2,5,1,1,1,1,1\n" + format_matrix(TOTALS[1:])}, kind="counts")
