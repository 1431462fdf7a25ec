"""New rows are prepared as the training rows were, one for one."""

import pandas as pd
import pytest

from deepgames.lab import load_data
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.new_rows import prepare_rows


@pytest.fixture
def prepare(tmp_path):
    def prepare(training, new, **keys):
        (tmp_path / "old.csv").write_text(training)
        known = load_data(path=str(tmp_path / "old.csv"), target=-1, scale=False, **keys)
        if isinstance(new, str):
            (tmp_path / "new.csv").write_text(new)
            new = tmp_path / "new.csv"
        return prepare_rows(new, known.preprocessing, DataConfig(**keys), {})[0].tolist()

    return prepare


@pytest.mark.parametrize("new", ["x\n1\n\n3\n", 'x\n1\n""\n3\n'])
def test_in_one_column_a_blank_line_is_a_row(new, prepare):
    assert prepare("x,y\n" + "7,a\n7,b\n" * 9, new) == [[1], [7], [3]]


def test_a_sparse_first_row_is_no_title(prepare):
    found = prepare("7,8,red,a\n7,8,red,b\n" * 9, ",,red\n1,2,red\n")
    assert found == [[7, 8, 1], [1, 2, 1]]


def test_a_first_row_that_counts_from_zero_is_no_header(prepare):
    assert prepare("7,8,a\n7,8,b\n" * 9, "0,1\n2,3\n") == [[0, 1], [2, 3]]


def test_a_cell_that_spells_a_columns_name_is_no_header(prepare):
    training = "size,red,colour,y\n" + "7,8,red,a\n7,8,red,b\n" * 9
    assert prepare(training, "1,2,red\n3,4,red\n") == [[1, 2, 1], [3, 4, 1]]


def test_na_means_what_it_did_in_training(prepare):
    training, new = "place,y\n" + "NA,a\nEU,b\n,a\n" * 9, "place\nNA\n"
    assert prepare(training, new, literal="NA") == [[0, 0, 1]]
    assert prepare(training, new) == [[1, 0]]


def test_a_frames_index_can_supply_a_column(prepare):
    new = pd.DataFrame({"x": [1, 2], "z": [3, 4]}).set_index("x")
    assert prepare("x,z,y\n" + "7,8,a\n7,8,b\n" * 9, new) == [[1, 3], [2, 4]]
