"""Configs, data, the training loop and the run folder: everything that does I/O."""

from deepgames.lab.certificate.certify import certify
from deepgames.lab.problems import BadInput
from deepgames.lab.runs import Run, run

__all__ = ["BadInput", "Run", "certify", "run"]
