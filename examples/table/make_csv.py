"""Writes scikit-learn's Wisconsin breast cancer data as a CSV, with five made-up sites."""

import csv
import sys

from sklearn.datasets import load_breast_cancer

data = load_breast_cancer()
with open(sys.argv[1], "w", newline="") as file:  # noqa: PTH123
    writer = csv.writer(file)
    writer.writerow(["site", *data.feature_names, "diagnosis"])
    for number, (features, label) in enumerate(zip(data.data, data.target, strict=True)):
        writer.writerow([f"site {number // 120 + 1}", *features, data.target_names[label]])
