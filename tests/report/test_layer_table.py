"""The table of layers, which the terminal and the report share."""

import numpy as np

from deepgames.cli import display
from deepgames.lab.store.history import Snapshot
from deepgames.report.units import layer_table


def units(regret, woke):
    usual = {"awake_share": 1.0, "dead": 0.0, "zero_weights": 0.0, "weights": 4.0}
    figures = {key: np.full(len(regret), value) for key, value in usual.items()}
    woke = np.array(woke, float)
    return figures | {"regret": np.array(regret), "waking_rounds": woke, "wake_rate": woke / 10}


def test_medians_are_over_units_that_woke_and_columns_that_say_nothing_are_left_out():
    layers = {"table": units([0, 0, 0, 2.0, 4], [0, 0, 0, 5, 5]), "asleep": units([0.0], [0])}
    table = layer_table(Snapshot.of(10, layers))
    assert table.headers == ["layer", "units", "median regret", "largest regret", "wake rate"]
    assert table.rows == [
        ["table", "5", "3", "4", "20.0%"],
        ["asleep", "1", "unknown", "unknown", "0.0%"],
    ]


def test_a_deep_model_fits_on_a_screen(capsys):
    kinds = [f"attention/part_{letter}" for letter in "abcdefghij"]
    layers = {f"block{i}/{kind}": units([i / 7e4], [1]) for i in range(12) for kind in kinds}
    table = layer_table(Snapshot.of(10, layers | {"fc2": units([1.0], [1])}), for_terminal=True)
    assert table.rows[0][:4] == ["block*/attention/part_a", "12", "7.86e-05", "0.000157"]
    assert table.rows[-1][0] == "fc2"
    display.show_table(table)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80


def test_layers_that_share_no_name_are_still_all_counted():
    layers = {"x" * length: units([1.0], [1]) for length in range(1, 31)}
    rows = layer_table(Snapshot.of(10, layers), for_terminal=True).rows
    assert len(rows) == 20 and rows[-1][:2] == ["11 others", "11"]
