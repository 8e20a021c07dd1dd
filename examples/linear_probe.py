"""A linear probe: how much of a definition's topic can be read off its sentence embedding?

    apt-get install wordnet-base
    pip install ".[plot]" onnxruntime "tokenizers>=1.0" huggingface_hub
    python examples/linear_probe.py

The texts are WordNet 3.0's, by Princeton University. The encoder is all-MiniLM-L6-v2, by sentence-transformers
(Apache 2.0), and is downloaded once. For your own study, replace `definitions` or `embed`.
"""

import re
from pathlib import Path

import numpy as np
import optax

import jaxlogreg as jlr

WORDNET = Path("/usr/share/wordnet")
ENCODER = "Xenova/all-MiniLM-L6-v2"


def definitions() -> tuple[list[str], np.ndarray]:
    """WordNet's 117,659 definitions, and the topic of each, of 45."""
    source = "".join((WORDNET / f"data.{part}").read_text() for part in ("noun", "verb", "adj", "adv"))
    topics, texts = zip(*re.findall(r"^\d{8} (\d\d) .*?\| (.*?) *$", source, re.MULTILINE), strict=True)
    return list(texts), np.array(topics, int)


def embed(texts: list[str]) -> np.ndarray:
    """The mean over a text's first 32 tokens, at unit length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    network = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json")).compile()
    tokens = [np.trim_zeros(np.array(tokenizer.encode(text).ids[:32]), "b") for text in texts]
    lengths, X = np.array(list(map(len, tokens))), np.empty((len(tokens), 384), np.float32)
    for length in np.unique(lengths):  # texts of one length need no padding
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, -(-len(alike) // 64)):
            ids = np.stack([tokens[row] for row in rows])
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            X[rows] = network.run(None, inputs)[0].mean(1)
    return X / np.linalg.norm(X, axis=1)[:, None]


def adamw(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    spare_the_intercept = jlr.Params(coef=True, intercept=False)
    return optax.adamw(learning_rate, weight_decay=weight_decay, mask=spare_the_intercept)


def probe(X: np.ndarray, y: np.ndarray, folder: Path) -> dict[str, float]:
    """Three fifths of the rows train, a fifth chooses, and the last fifth is looked at once. Returns its accuracies."""
    part = np.random.default_rng(0).permutation(len(y)) % 5
    train, validation, test = ((X[rows], y[rows]) for rows in (part < 3, part == 3, part == 4))
    shared = {"validation": validation, "reduction": "mean", "scores": ["top_5_accuracy", "balanced_accuracy"]}

    # As a paper would train it: minibatches and early stopping, with three seeds.
    grid = {"learning_rate": [0.003, 0.03, 0.3], "weight_decay": [0.0, 0.01], "seed": [0, 1, 2]}
    run = {"solver": adamw, "batch_size": 256, "tol": 0, "max_steps": 2000, "history": 25, "patience": 5}
    trained = jlr.sweep(*train, grid, **run, **shared)
    # And solved exactly, where the penalty is all there is to choose.
    solved = jlr.sweep(*train, {"l2": np.logspace(-6, -3, 7)}, **shared)
    print(trained, solved, sep="\n\n")

    folder.mkdir(parents=True, exist_ok=True)
    trained.save(folder / "trained.safetensors")
    draw(trained, solved, folder / "probe.png")
    return {"AdamW": trained.best.score(*test), "exact": solved.best.score(*test)}


def draw(trained: jlr.SweepResult, solved: jlr.SweepResult, path: Path) -> None:
    from matplotlib.figure import Figure

    from jaxlogreg import plots

    figure = Figure(figsize=(13, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    rates = np.unique(trained.settings["learning_rate"])
    runs = {f"rate {rate:g}": trained.model(trained.best_setting | {"learning_rate": rate}) for rate in rates}
    plots.learning_curves(runs, left)
    plots.heat_map(trained, middle)
    plots.validation_curve(solved, right)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    texts, topics = definitions()
    common = np.flatnonzero(np.bincount(topics)[topics] >= 500)[::8]  # so that every part has every topic
    accuracies = probe(embed([texts[row] for row in common]), topics[common], Path("results/linear_probe"))
    print(f"\n{len(common):,} definitions of {len(set(topics[common]))} topics. Accuracy on the test rows:")
    print(*(f"{name} {accuracy:.4f}" for name, accuracy in accuracies.items()), sep=", ")
