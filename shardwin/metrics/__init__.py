"""What a pass has done and where its time went: counters, the report and its verdict."""
