import pytest

from moe_common.errors import InputError
from moe_workloads.loading import load_trace


@pytest.mark.parametrize(
    "header",
    [
        "step,layer_id,expert_id,token_assignments",
        "Iteration,MoE Layer,Expert No.,Routed tokens",
        "stepId,layerIdx,expertId,tokenCount",
        "global_step,layer_num,logical_expert_id,load",
        "batch_idx,layers,experts,hits",
        "步,层,专家,Token数",
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_ordinary_titles_name_the_columns(load_files, header, suffix):
    row = dict(zip(header.split(","), [7, 2, 1, 5], strict=True))
    content = f"{header}\n7,2,1,5\n" if suffix == "csv" else [row]
    trace = load_files({f"t.{suffix}": content}, model=None)
    assert (trace.step_ids.tolist(), trace.layer_ids.tolist()) == ([7], [2])
    assert trace.counts.tolist() == [[[0, 5]]]


@pytest.mark.parametrize("titles", ["tokens,num_tokens", "count,load"])
def test_less_specific_title_is_an_extra_column(load_files, titles):
    trace = load_files({"t.csv": f"step,layer,expert,{titles}\n0,0,0,5,9\n"}, model=None)
    assert trace.assignments == 5


@pytest.mark.parametrize(("first", "second"), [("count", "token_assignments"), ("Hits", "Load")])
def test_two_candidate_columns_are_both_named(load_files, first, second):
    with pytest.raises(InputError, match=f"'{first}' and '{second}' both mean tokens"):
        load_files({"t.csv": f"step,layer,expert,{first},{second}\n0,0,0,5,9\n"}, model=None)


def test_missing_column_error_names_only_required_columns(load_files):
    with pytest.raises(InputError, match=r"no column tokens; the header needs layer, expert, tokens"):
        load_files({"t.csv": "layer_id,expert_id,weight\n0,0,5\n"}, model=None)


@pytest.mark.parametrize("layer", ["layer_3", "Layer 3", "model.layers.3.mlp.gate"])
def test_layer_name_gives_the_layer_number(load_files, layer):
    trace = load_files({"t.csv": f"step,layer_name,expert,tokens\n0,{layer},0,5\n"}, model=None)
    assert trace.layer_ids.tolist() == [3]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_encoding_applies_to_titles_and_labels(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("步,层,专家,次数,phase\n0,0,0,5,解码\n", encoding=encoding)
    assert load_trace(tmp_path / "t.csv", encoding=encoding).phases.tolist() == ["解码"]


def test_shared_header_variant(data_directory):
    assert (
        load_trace(data_directory / "cases/csv-header-variants/counts.csv", allow_summed=True).assignments
        == 16
    )
