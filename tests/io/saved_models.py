"""The models in version*/. `python -m tests.io.saved_models` writes the current version's folder.

Run that only while the version is unreleased: the files stand for those that users hold.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import mbgpu
from mbgpu import estimators
from mbgpu.io.model import FORMAT_VERSION

FOLDER = Path(__file__).parent
NAMES = [name for name in estimators.__all__ if hasattr(getattr(estimators, name), "fit")]


def tables():
    cells = np.arange(1, 12 * 9 + 1).reshape(12, 9)
    values = pd.DataFrame((cells**3 % 101) // 7, [f"{i:03}" for i in range(12)], list("abcdefghi"))
    return values.iloc[:, :5], values.iloc[:, 5:]


def new_samples(name):
    x, y = tables()
    if name in ("CompositionalPLS", "SOBI"):
        return x
    return {"x": x, "y": y.mask(y == 5) if name == "SCA" else y}


def fitted(name, **options):
    """A model and the data to transform with it."""
    new = new_samples(name)
    if name == "CompositionalPLS":
        return mbgpu.CompositionalPLS(2, cv=KFold(3), **options).fit(*tables()), new
    if name == "SOBI":
        return mbgpu.SOBI(3, lags=range(1, 3), **options).fit(new), new
    if name.startswith("BlockPLS"):
        y = tables()[1]["f"]
        y = y if name == "BlockPLS" else (y > 6).map({True: "high", False: "low"})
        options |= {"keep": "auto", "grid": [3, 4], "cv": KFold(2), "compositional": ["x"]}
        return getattr(mbgpu, name)(2, **options).fit(new, y), new
    if name == "DiscoSCA":
        options["keep"] = {"x": [2, 3], "y": 2}
    return getattr(mbgpu, name)(2, scale=True, compositional=["x"], **options).fit(new), new


def results(model):
    """What a user gets from a model."""
    new = new_samples(type(model).__name__)
    actual = {"transform": model.transform(new), **model.summary()}
    if isinstance(model, mbgpu.CompositionalPLS):
        actual |= {"predict": model.predict(new), "scores": model.x_scores_, "coef": model.coef_}
    elif isinstance(model, mbgpu.SOBI):
        actual |= {"mixing": model.mixing_, "back": model.inverse_transform(actual["transform"])}
    elif isinstance(model, mbgpu.BlockPLS | mbgpu.BlockPLSDA):
        decide = getattr(model, "decision_function", model.predict)
        actual |= {"predict": decide(new), "alone": decide({"x": new["x"]})}
        actual |= {"scores": model.score_tables()["y"], **model.markers()[["weight", "frequency"]]}
    else:
        actual |= {"scores": model.shared_, "loadings": model.specific_["x"]}
    notes = getattr(model, "notes_", [])
    return {"notes": notes} | {key: support.to_numpy().tolist() for key, support in actual.items()}


def other_kinds():
    """The estimator, parameters and data of each model in version2/kinds."""
    x, y = tables()
    groups = [x[:7], x[4:].iloc[:, ::-1], x[::2] ** 2]
    is_missing = [x.mask(x == 5).assign(e=0) for x in groups[:2]]
    rare = {"shared": "columns", "compositional": True, "min_prevalence": 0.3}
    return {
        "constrained-scores": ("SCAInd", {"shared": "columns"}, [groups]),
        "gaps-and-rare-parts": ("DiscoSCA", rare, [is_missing]),
        "one-array": ("GSVD", {"block_sizes": (5, 4)}, [np.hstack([x, y]).astype("f4")]),
        "one-response": ("CompositionalPLS", {"compositional": "x"}, [x, y["f"][:1:-1]]),
    }


def outputs(model, X):
    """Training scores, loadings, new scores and what those give back, in one list."""
    scores = model.transform(X)
    if isinstance(model, mbgpu.CompositionalPLS):
        parts = [*model.tables().values(), scores, model.predict(X)]
    else:
        parts = [model.shared_, model.specific_, scores, model.inverse_transform(scores)]
    parts = [x for part in parts for x in (part if isinstance(part, list) else [part])]
    return np.concatenate([np.ravel(x) for x in parts]).astype(float).round(6).tolist()


def write_results(folder):
    actual = {path.stem: results(mbgpu.load(path)) for path in sorted(folder.glob("*.npz"))}
    rounded = json.loads(json.dumps(actual), parse_float=lambda text: round(float(text), 8))
    lines = [f"{json.dumps(name)}: {json.dumps(item)}" for name, item in rounded.items()]
    (folder / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    directory = FOLDER / f"version{FORMAT_VERSION}"
    directory.mkdir(exist_ok=True)
    for name in NAMES:
        mbgpu.save(fitted(name)[0], directory / f"{name}.npz", samples=True)
    write_results(directory)
