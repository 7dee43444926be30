"""How often a report's conclusions claim something of unrelated data.

python -m benchmarks.report_rates
"""

import numpy as np
import pandas as pd

import mbgpu
from mbgpu.cli.conclusions import describe_fit

N_RUNS = 100
rng = np.random.default_rng(0)


def claims_prediction(model, evaluation=None):
    return "not shown" not in describe_fit(model, pd.DataFrame(), evaluation=evaluation)[0].claim


def run_pls_trial(n_samples, n_x_features, n_y_features):
    model = mbgpu.CompositionalPLS(2, cv=10, compositional="none")
    return claims_prediction(
        model.fit(
            rng.normal(size=(n_samples, n_x_features)), rng.normal(size=(n_samples, n_y_features))
        )
    )


def run_classification_trial(*class_sizes):
    y = np.repeat(range(len(class_sizes)), class_sizes)
    blocks = [rng.normal(size=(len(y), n_features)) for n_features in (60, 20)]
    model = mbgpu.BlockPLSDA(2, keep=5).fit(blocks, y)
    return claims_prediction(model, model.performance(blocks, y, n_repeats=1))


def run_association_trial(n_samples):
    model = mbgpu.SCA(4).fit([rng.standard_t(3, size=(n_samples, 8))])
    columns = (
        rng.choice(list("abc"), n_samples),
        rng.lognormal(0, 2, n_samples),
        rng.uniform(size=n_samples) < 0.2,
    )
    table = mbgpu.associations(model, pd.DataFrame(dict(enumerate(columns))))
    return table["adjusted p"].min() <= 0.05


CASES = {
    "pls": (run_pls_trial, [(12, 50, 1), (30, 3, 1), (30, 200, 1), (30, 20, 5), (100, 10, 1)]),
    "labels": (run_classification_trial, [(10, 10), (34, 6), (20, 20, 20)]),
    "metadata": (run_association_trial, [(15,), (40,), (300,)]),
}

if __name__ == "__main__":
    for name, (trial, cases) in CASES.items():
        counts = [int(sum(trial(*case) for _ in range(N_RUNS))) for case in cases]
        print(f"{name}: {sum(counts)} of {N_RUNS * len(cases)}; by case {counts}")
