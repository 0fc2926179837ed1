"""Made-up runs with a known truth, for the tests of tables, statistics and reports."""

from dataclasses import replace

import numpy as np

from probing_jax.scores.records import (
    BASELINE_LAYER,
    Evaluation,
    Failure,
    InterventionEffect,
    OnlineBlock,
    PatchingGrid,
    ProbeScores,
    Run,
)


def evaluation(task="binary", n=300, layers=3, labels=1, folds=3, seeds=1, skill=None, seed=0, group_size=2, **given):
    """`skill` is each probe's gap between the classes, in noise SDs: one number, or one per layer."""
    rng = np.random.default_rng(seed)
    layers = range(layers) if isinstance(layers, int) else layers
    groups = np.arange(n) // group_size
    if task == "regression":
        y = rng.normal(size=(n, labels))
        signal = y
    elif task == "multiclass":
        y = rng.integers(3, size=(n, 1)).astype(float)
        signal = np.eye(3)[y[:, 0].astype(int)]
    else:
        y = (rng.random((n, labels)) < np.geomspace(0.5, 0.05, labels)).astype(float)
        signal = y - 0.5
    shape = (seeds, len(layers), *signal.shape)
    common = rng.normal(size=signal.shape)
    probes = {}
    for name, gap in (skill or {"logistic": 2.0, "mlp": 2.0}).items():
        gap = np.broadcast_to(gap, len(layers))[:, None, None]
        noise = 0.95 * common + 0.3 * rng.normal(size=shape)
        logits = signal + noise / (0.5 + gap) if task == "regression" else gap * signal + noise
        linear = "mlp" not in name
        probes[name] = ProbeScores(
            logits=logits.astype(np.float32),
            linear=linear,
            kind=name.split("@")[0],
            pooling=name.partition("@")[2] or "mean",
            unpooled=name.split("@")[0],
            inner_loss=1 / (1 + gap) + 0.005 * rng.normal(size=(seeds, len(layers), folds, y.shape[1])),
            directions=rng.normal(size=(len(layers), signal.shape[1], 16)).cumsum(axis=0) if linear else None,
        )
    fields = {
        "task": task,
        "label_names": [f"label{i}" for i in range(y.shape[1])],
        "layers": layers,
        "seeds": range(seeds),
        "rows": np.arange(n),
        "labels": y,
        "groups": groups,
        "folds": groups % folds,
        "probes": probes,
    }
    return Evaluation(**{**fields, **given})


def with_heads(layers=2, heads=3, **options):
    """`skill` is one number, or one for each head of each layer in turn."""
    places = np.repeat(np.arange(layers), heads).tolist()
    return evaluation(layers=places, heads=list(range(heads)) * layers, **options)


def with_scores(e, probe, **changes):
    return replace(e, probes={**e.probes, probe: replace(e.probes[probe], **changes)})


def in_units(e, scale, offset=0.0):
    """A regression as it would be with its targets rescaled, for probes that take no steps."""
    scale = np.asarray(scale, float)
    probes = {
        name: replace(s, logits=s.logits.astype(float) * scale + offset, inner_loss=s.inner_loss * scale**2)
        for name, s in e.probes.items()
    }
    return replace(e, labels=e.labels * scale + offset, probes=probes)


def full_run(layers=4, n=300, name="toxic", model="org/model", words=1.0, **options):
    """One sweep with every kind of record."""
    rng = np.random.default_rng(0)
    hump = 0.5 + 2 * np.sin(np.linspace(0.2, 2.4, layers))
    where = {"n": n, "model": model, "train": name, "eval": name, **options}
    real = evaluation(layers=layers, skill={"logistic": hump, "mlp": 1.25 * hump}, **where)
    real = replace(
        real,
        label_names=[name, *real.label_names[1:]],
        classes=["civil", name] if real.task == "binary" else [],
        texts=[f"text {i} about {name}" for i in range(n)],
        components=rng.normal(size=(layers, n, 2)) + 2 * real.labels[:, :1],
        component_rows=np.arange(n),
        notes=["3 texts were cut at 512 tokens."],
    )
    controls = [
        evaluation(layers=layers, control="shuffled", skill={"logistic": 0, "mlp": 0}, seed=1, **where),
        evaluation(layers=layers, control="erased", skill={"logistic": 0, "mlp": 1.5}, **where),
        evaluation(layers=layers, control="erased_shuffled", skill={"logistic": 0, "mlp": 0}, seed=1, **where),
        evaluation(
            layers=[BASELINE_LAYER],
            control="baseline",
            skill={"majority": 0, "length": 0.4, "bag_of_words": words},
            **where,
        ),
    ]
    online = [
        OnlineBlock(
            model=model,
            train=name,
            layer=layer,
            probe=probe,
            label=name,
            trained_on=size,
            size=size,
            bits=size * (0.2 + slow / (hump[layer] * size**0.5)),
            accuracy=0.9 - slow / (5 * size**0.5),
        )
        for layer in range(layers)
        for probe, slow in (("logistic", 3), ("mlp", 4))
        for size in (8, 16, 32, 64, 128)
    ]
    effects = [
        InterventionEffect(
            model=model,
            train=name,
            probe="logistic",
            direction=direction,
            draw=draw,
            strength=strength,
            change=slope * strength,
            share=2 * slope * strength,
            low=slope * strength - 0.02,
            high=slope * strength + 0.02,
        )
        for direction, draw, slope in (("probe", 0, 0.2), ("random", 0, 0.01), ("random", 1, -0.02))
        for strength in (-2, -1, 0, 1, 2)
    ]
    patching = PatchingGrid(
        model=model,
        grid=-1 + 3 * rng.random((layers, 6)) ** 4,
        tokens=["This", " is", f" {name}", "\n", "Label", ":"],
        clean=2.0,
        corrupted=-1.0,
        chosen={"a": 0, "b": layers // 4, "c": layers // 2, "d": layers - 1},
    )
    return Run(
        evaluations=[real, *(replace(control, label_names=real.label_names) for control in controls)],
        online=online,
        patching=[patching],
        interventions=effects,
        failures=[Failure(f"gated {name}", "it needs an account.")],
        settings={"recipe": "default", "datasets": name},
    )


def transfer_run(models=2, n=120):
    """The toxicity study's shape: three training sets, four evaluation sets, four layers chosen by patching."""
    datasets = ["code", "gitter", "hatecheck", "comments"]
    return Run(
        evaluations=[
            evaluation(
                n=n,
                folds=1,
                layers=[1, 4, 17 + model, 27 + model],
                seed=100 * model + 10 * i + j,
                skill={
                    "logistic": np.array([0.5, 1, 1.5, 1.4]) * (1 + (i == j)),
                    "mlp": np.array([0.4, 1.1, 1.8, 1.8]) * (1 + (i == j)) * (1 - 0.2 * (model % 2)),
                },
                slots=dict(zip([1, 4, 17 + model, 27 + model], "abcd", strict=True)),
                experiment="transfer",
                model=f"org/model-{model}",
                family=("qwen3", "gemma3")[model % 2],
                train=train,
                eval=scored,
            )
            for model in range(models)
            for i, train in enumerate(datasets[:3])
            for j, scored in enumerate(datasets)
        ]
    )


def concepts_run(models=2, datasets=3, n=120, labels=4, transferred=2):
    """The concepts study's shape: one layer, many labels, and pairs of datasets that share nothing."""

    def one(model, i, j, experiment):
        return evaluation(
            "multilabel",
            n=n,
            labels=labels,
            layers=[11],
            folds=4 if experiment == "sweep" else 1,
            seed=100 * model + 10 * i + j,
            skill={"logistic": 2 + (i == j), "mlp": 1.8 + (i == j) + 0.1 * j},
            experiment=experiment,
            model=f"org/encoder-base-{model}",
            family=f"family{model // 3}",
            train=f"dataset{i}",
            eval=f"dataset{j}",
        )

    pairs = [(i, j) for i in range(datasets) for j in range(datasets) if abs(i - j) % 3 != 2]
    sweeps = [one(model, i, i, "sweep") for model in range(models) for i in range(datasets)]
    return Run(evaluations=sweeps + [one(model, i, j, "transfer") for model in range(transferred) for i, j in pairs])
