"""Turn telemanom's labeled_anomalies.csv into a table for --label-ranges.

python examples/telemanom_ranges.py labeled_anomalies.csv > ranges.csv
shardwin ingest test/A-5.npy test/P-1.npy -o smap.zarr --label-ranges ranges.csv
"""

import csv
import json
import sys

table = csv.writer(sys.stdout)
table.writerow(["file", "start", "last", "label"])  # "last", because telemanom's ranges include their end.
with open(sys.argv[1], newline="") as file:
    for channel in csv.DictReader(file):
        for start, last in json.loads(channel["anomaly_sequences"]):
            table.writerow([channel["chan_id"], start, last, 1])
