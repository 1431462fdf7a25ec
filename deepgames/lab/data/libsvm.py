"""LIBSVM files, as a dense table or as a sparse matrix."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse import csr_matrix

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data.arrays import FEWER, as_inputs
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.files import by_split, data_files, unpacked
from deepgames.lab.data.preparing import Examples, first_feature, sets_of
from deepgames.lab.data.tasks import targets
from deepgames.units.memory import host_memory, require_memory

DENSE_CELL_BYTES = 24  # while a LIBSVM file is made a dense table
_LIBSVM_ROW = re.compile(rb"[-+\d.eE]+(,\d+)*(\s+(qid|\d+):([-+\d.eE]+|nan))+", re.IGNORECASE)
_TIME_OF_DAY = re.compile(rb"\S+\s+[012]?\d:[0-5]\d")


def is_libsvm(path: Path) -> bool:
    """Whether most of its first lines are LIBSVM's. A table can look so, and that is refused."""
    with unpacked(path) as file:
        lines = [line.partition(b"#")[0].strip() for line in file.read(1 << 20).splitlines()]
    lines = [line for line in lines if len(line.split()) > 1]  # an example may have no feature
    rows = [line for line in lines if _LIBSVM_ROW.fullmatch(line)]
    if not rows or 2 * len(rows) < len(lines):
        return False
    has_times = all(map(_TIME_OF_DAY.fullmatch, rows))
    if has_times != any(suffix.lower() in (".csv", ".tsv") for suffix in path.suffixes):
        raise ValueError("it might be a table or LIBSVM. Set data.format to csv or libsvm.")
    return not has_times


def read_libsvm(path: Path) -> tuple[csr_matrix, np.ndarray]:
    """A sparse matrix whose columns are the file's own indices, and the targets."""
    from sklearn.datasets import load_svmlight_file  # slow to import

    fault = f"{path} is not in LIBSVM format, `label index:value ...`; mend it or set data.format"
    with unpacked(path) as file, blame(fault, ValueError, OverflowError):
        return load_svmlight_file(file, zero_based=True)


def dense_table(sparse: csr_matrix) -> pd.DataFrame:
    require_memory("As a dense table it", 8 * sparse.shape[0] * sparse.shape[1], 3, FEWER)
    return pd.DataFrame(as_inputs(sparse.toarray())).iloc[:, first_feature(sparse) :]


def libsvm_examples(job: Job) -> Examples:
    files, config = by_split(data_files(job.path, "libsvm", job.notes), job), job.config
    xs, ys = zip(*map(read_libsvm, files), strict=True)
    width = max(part.shape[1] for part in xs)
    for part in xs:  # a file is only as wide as the last feature that occurs in it
        part.resize(part.shape[0], width)
    x, sets = scipy.sparse.vstack(xs, "csr"), sets_of(files.values(), map(len, ys))
    job.note("Read as LIBSVM, so each line begins with its target.")
    if config.task == "autoencoding" and config.sparse:
        raise BadInput("data.task: autoencoding needs dense data. Set data.sparse=false.")
    fits = DENSE_CELL_BYTES * x.shape[0] * width <= host_memory() or config.task == "autoencoding"
    x = x if config.sparse or (config.sparse is None and not fits) else dense_table(x)
    return Examples(x, *targets(np.concatenate(ys), config.task, job), sets)
