"""Runs the docs' shell commands as they are written, but small, and with no network."""

import gzip
import os
import re
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from typer.testing import CliRunner

from deepgames.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("experiments/*.md")),
]
VARIABLE = re.compile(r"[A-Z_]+=")
# These overrides beat any number of epochs, and leave a resumed run some rounds to play.
SHORT = {
    "run": "train.rounds=20",
    "sweep": "train.rounds=20",
    "resume": "train.rounds=40",
    "certify": "certify.iterations=2",
}


def write_mnist(folder):
    """Ten random patterns of 28 x 28 under noise, in MNIST's files: 1,200 + 200 images."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    patterns = rng.random((10, 7, 7)).repeat(4, axis=1).repeat(4, axis=2) < 0.2
    for part, count in {"train": 1200, "t10k": 200}.items():
        labels = np.arange(count) % 10
        images = 200 * patterns[labels] + rng.integers(0, 50, (count, 28, 28))
        for kind, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content = header + array.astype(np.uint8).tobytes()
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(content, 1))


def write_inputs():
    """Makes up, in the working folder, the files that the docs expect a reader to have."""
    write_mnist(Path("DIR"))
    Path("book.txt").write_text("".join(f"{n} and one make {n + 1}.\n" for n in range(400)))
    Path("prompt.txt").write_text("7 and one")
    rng = np.random.default_rng(0)
    wine = pd.DataFrame({"acidity": rng.normal(7, 1, 60), "colour": ["red", "white"] * 30})
    wine.head(5).to_csv("new.csv", index=False)
    wine.assign(quality=np.where(wine["acidity"] > 7, "good", "poor")).to_csv(
        "wine.csv", index=False
    )


def cache_settings():
    """One compilation cache for all commands, in the temporary folder that conftest.py makes."""
    return {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(Path(os.environ["XDG_CACHE_HOME"]) / "commands"),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }


def parse(command):
    """The variables that are set before a command, and its words."""
    words, variables = shlex.split(command), {}
    while VARIABLE.match(words[0]):
        name, value = words.pop(0).split("=", 1)
        variables[name] = value
    return variables, words


def can_run(command):
    program, first, *_ = *parse(command)[1], ""
    return program == "deepgames" or (program == "python" and first.startswith("experiments/"))


def _downloads(config):
    path = Path(config) if Path(config).is_file() else ROOT / "configs" / f"{config}.yaml"
    return path.is_file() and "mnist" in str(yaml.safe_load(path.read_text("utf-8")).get("data"))


def _shortened(arguments):
    """The arguments of `deepgames`, with little work and made-up images for MNIST."""
    if arguments[0] == "race":  # The last of a repeated option counts.
        kept = [word for word in arguments if not word.startswith("train.rounds=")]
        return [*kept, "train.rounds=10", "race.lengths=[]", "--trials", "2", "--seeds", "2"]
    if arguments[0] == "resume" and (Path(arguments[1]) / "race.json").is_file():
        return arguments  # a race cannot be made longer
    added = [SHORT[arguments[0]]] if arguments[0] in SHORT else []
    if arguments[0] in ("run", "sweep") and _downloads(arguments[1]):
        added.append("data.path=DIR")
    if arguments[0] == "certify":  # Each layer's solve is a compilation, so none is run unasked.
        given = {word.partition("=")[0] for word in arguments}
        added += [f"{key}={{}}" for key in sorted({"certify.nash", "certify.hindsight"} - given)]
    keys = {word.partition("=")[0] for word in added}
    return [word for word in arguments if word.partition("=")[0] not in keys] + added


def _in_new_process(arguments, variables):
    cache = {name.upper(): str(value) for name, value in cache_settings().items()}
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # compiling is nearly all of the work
    environment = os.environ | quick | cache | variables
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8"
    )
    return done.returncode, done.stdout, done.stderr


def run(command):
    """Runs a command in the working folder, after `write_inputs`, and returns what it printed."""
    assert can_run(command), f"Cannot run {command!r}. Add it to NOT_RUN, with the reason."
    variables, (program, *arguments) = parse(command)
    if program == "python":
        script = ROOT / arguments[0]
        small = ["--quick", "--data", "DIR", "--figures", "figures"]
        if "--fashion" in script.read_text("utf-8"):
            small += ["--fashion", "DIR"]
        status, printed, errors = _in_new_process([script, *arguments[1:], *small], variables)
    elif variables:  # JAX reads its variables once, on import
        arguments = ["-m", "deepgames.cli", *_shortened(arguments)]
        status, printed, errors = _in_new_process(arguments, variables)
    else:
        result = CliRunner().invoke(app, _shortened(arguments), catch_exceptions=False)
        status, printed, errors = result.exit_code, result.stdout, result.stderr
    assert status == 0, f"{command}\n{printed}\n{errors}"
    return printed
