"""Reports on runs: tables, the terminal summary, HTML pages, timelines and the CI gate."""
