"""Configs, data, the training loop, sweeps and the run folder: everything that does I/O."""

from deepgames.lab.certificate.certify import certify
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.data.load import open_data as load_data
from deepgames.lab.predicting import load
from deepgames.lab.race.launch import race
from deepgames.lab.runs import Run, run
from deepgames.lab.store.results import summarise
from deepgames.lab.store.weight_files import export
from deepgames.lab.sweeps import resume, sweep

__all__ = [
    "BadInput",
    "Run",
    "certify",
    "export",
    "load",
    "load_data",
    "race",
    "resume",
    "run",
    "summarise",
    "sweep",
]
