"""Turn NAB's combined_windows.json into a table for --label-ranges.

python examples/nab_ranges.py combined_windows.json > ranges.csv
shardwin ingest data/ -o nab.zarr --time timestamp --time-reset split --label-ranges ranges.csv
"""

import csv
import json
import sys
from pathlib import Path

table = csv.writer(sys.stdout)
table.writerow(["file", "start_time", "last_time", "label"])
for name, windows in json.loads(Path(sys.argv[1]).read_text()).items():
    for start, last in windows:
        table.writerow([Path(name).name, start, last, 1])
