from moe_runner import console


def test_progress_has_amount_rate_and_time_left():
    assert (
        console.describe_progress(500, 4000, "items", elapsed_s=2)
        == "500 of 4,000 items, 250/s, 0:00:14 left"
    )
    assert console.describe_progress(0.25, 1, None, elapsed_s=30) == "25%, 0:01:30 left"
    assert console.describe_progress(0, 8, "items", elapsed_s=5) == "0 of 8 items"


def test_log_gets_progress_only_after_the_interval(capsys, monkeypatch):
    with console.show_progress("Executing", 4, unit="items") as advance_progress:
        advance_progress(1)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(console, "PROGRESS_LOG_INTERVAL_S", 0)
        advance_progress(2)
    assert capsys.readouterr().err.startswith("Executing: 3 of 4 items, ")
