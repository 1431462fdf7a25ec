"""The certificate's measures. Each says which loss it is about, against what, and how exactly."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from deepgames._xla.compiling import quick_jit
from deepgames.analysis import gaps
from deepgames.analysis.drift import switching_regret, window_regret
from deepgames.analysis.gating import gate_switches
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.now import Now
from deepgames.lab.certificate.past import Past
from deepgames.lab.certificate.rerun import Rerun
from deepgames.lab.store.results import layer_quantile
from deepgames.network.frozen import freeze
from deepgames.units.custom_maps import map_regret
from deepgames.units.ledger import LedgerState, accounts, relative_regret, waking_regret
from deepgames.units.linear_maps import linear_regret
from deepgames.units.trees import Inputs, Params, Variables

GATE_SAMPLE = 1000  # training examples on which switches and the zannis' gap are measured
FIXED = "any fixed weights in the unit's set, as `sets` gives it"


def as_the_data_change(found: dict[str, Any]) -> list[str]:
    """Switching and window regret in words, for data on which fixed weights are a weak rival."""
    if "window_regret" not in found:
        return ["Switching and window regret need a replay of the run, and there was none."]

    def largest(measure: str) -> tuple[str, np.ndarray]:
        layers = found[measure]["layers"]
        maxima = {name: np.array(layer["max"], float) for name, layer in layers.items()}
        name = max(maxima, key=lambda name: maxima[name].max())
        return name, maxima[name]

    (_, fixed), (layer, switching) = largest("external_regret"), largest("switching_regret")
    (worst, by_window), ends = largest("window_regret"), found["window_regret"]["ends"]
    at = by_window.argmax()
    return [
        f"The data may change, so fixed weights are a weak rival. Against them, the largest regret "
        f"of a unit is {fixed:.3g} for each waking round, going by its gradients. Against "
        f"{found['switching_regret']['against']}, it is {switching:.3g}, in {layer}. Against the "
        f"best weights for one window alone, it is {by_window[at]:.3g}, in {worst} over rounds "
        f"{ends[at] + 1:,} to {ends[at + 1]:,}."
    ]


def _measure(loss: str, against: str, kind: str, layers: Any, **more: Any) -> dict[str, Any]:
    return {"loss": loss, "against": against, "kind": kind, **more, "layers": layers}


def _by_layer(figures: Mapping[str, ArrayLike], ledger: LedgerState | None) -> dict[str, Any]:
    """With no `ledger` the figures are not of units, and all count in the median."""
    books = {} if ledger is None else accounts(ledger)
    layers = {}
    for name, values in jax.device_get(dict(figures)).items():
        rounds = np.asarray(books[name].rounds) if books else np.ones(values.shape[-1])
        median = layer_quantile(values, rounds)
        layers[name] = {"max": values.max(axis=-1), "median": median, "values": values}
    return layers


def of_the_ledger(ledger: LedgerState, past: Past, replayed: dict[str, Any]) -> dict[str, Any]:
    """Measures of the whole play that need no replay, though what was `replayed` adds to them."""
    external, relative = jax.device_get(
        quick_jit(lambda books: (waking_regret(books), relative_regret(books)))(ledger)
    )
    everyone, hindsight = np.concatenate(list(external.values())), past.contest.as_layers()
    linear = [
        layer["max"] for layer in replayed.get("linear_regret", {}).get("layers", {}).values()
    ]
    for name, layer in hindsight.items():
        layer["wake_rate"] = past.contest.worth[name]
    return {
        "external_regret": _measure("PS-Grad", FIXED, "exact", _by_layer(external, ledger)),
        "relative_regret": _measure(
            "PS-Grad, as a multiple of the no-regret rate",
            FIXED,
            "exact",
            _by_layer(relative, ledger),
        ),
        "hindsight_regret": _measure("PS-Pred", FIXED, "bracket", hindsight),
        "equilibrium": {
            "loss": "PS-Grad",
            "against": "constant maps (coarse); linear and constant maps (linear)",
            "kind": "exact, and an upper bound for PS-Pred",
            "coarse": everyone.max(),
            "linear": np.max([everyone.max(), *linear]) if len(linear) == len(external) else None,
            "sum_of_regrets": everyone.sum(dtype=float),
        },
    }


def of_the_replay(experiment: Experiment, run: Rerun) -> dict[str, Any]:
    """Measures that need the past rounds, each per waking round."""
    options, ledger = experiment.config.certify, run.ledgers[-1]
    state = ledger, run.tracked
    linear = quick_jit(linear_regret)(state) if run.tracked[0].moments else {}
    found = {
        "linear_regret": _measure(
            "PS-Grad", "linear maps of the set", "exact", _by_layer(linear, ledger)
        ),
        "window_regret": _measure(
            "PS-Grad",
            f"{FIXED}, in each window",
            "exact",
            _by_layer(window_regret(run.ledgers), ledger),
            ends=run.ends,
        ),
        "switching_regret": _measure(
            "PS-Grad",
            f"weights that switch at most {options.switches} times, at the ends of windows",
            "exact",
            _by_layer(switching_regret(run.ledgers, options.switches), ledger),
        ),
    }
    if run.monitors:
        gates = {
            n: [g._asdict() | {"regret": g.regret} for g in each]
            for n, each in run.monitors.items()
        }
        found["monitor_regret"] = _measure(
            "the error plus prices, per example", "the policies listed", "exact", gates
        )
    if options.maps:
        against = ", ".join(options.maps)
        found["map_regret"] = _measure(
            "PS-Grad", against, "exact", _by_layer(quick_jit(map_regret)(state), ledger)
        )
    return found


def of_the_weights(now: Now, ledger: LedgerState) -> dict[str, Any]:
    """Measures of one set of weights, on the training data or their sample, in evaluation mode."""
    nash, frozen = now.contest.as_layers(), "with zannis and other units frozen"
    for name, layer in nash.items():
        layer["true_gain"] = now.true_gains[name]
        if "as_one_player" in layer:
            layer["as_one_player"]["true_gain"] = now.true_gains[name][0]
            layer["true_gain"] = np.full(len(layer["lower"]), np.nan)
    return {
        "kkt_gap": _measure(
            "PS-Grad on the training set", FIXED, "exact", _by_layer(now.kkt, ledger)
        ),
        "nash_gap": _measure("PS-Pred on the training set", f"{FIXED}, {frozen}", "bracket", nash),
        "gap_by_move": {
            "loss": "PS-Pred on the training set",
            "against": f"weights in the set within `size` diameters of the unit's own, {frozen}",
            "kind": "bracket",
            "sizes": [row | ({"upper": None} if now.contest.doubt else {}) for row in now.moves],
        },
        "gates": {
            name: {
                "awake_share": share.mean(),
                "dead_units": np.flatnonzero(share == 0),
                "values": share,
            }
            for name, share in now.shares.items()
        },
    }


def gate_movement(experiment: Experiment, run: Rerun) -> dict[str, Any]:
    """Only the gates of a `dg.Layer` have moves, so a `model` has no such measures."""
    if experiment.config.model is not None:
        return {}
    rows = experiment.source.evaluated["train"]
    x, _ = experiment.source.on_host(np.random.RandomState(0).permutation(rows)[:GATE_SAMPLE])
    model, kwargs = experiment.setup.model, experiment.setup.eval_kwargs
    switches = gate_switches(model, run.variables, x, kwargs=kwargs, layout=experiment.shapes)

    @quick_jit
    def zannis(moved_at: Variables, params: Params, x: Inputs) -> dict[str, jax.Array]:
        others = {name: tree for name, tree in moved_at.items() if name != "params"}
        frozen = freeze(model, moved_at["params"], x, collections=others, kwargs=kwargs)
        return gaps.zanni_gap(frozen.replace(params=params))

    now, stale = (zannis(run.variables[at], run.final.params, x) for at in (-1, -2))
    return {
        "gate_switches": {
            "about": f"the share of components, on {len(x):,} examples, that switch in each window",
            "layers": _by_layer(switches, None),
        },
        "zanni_gap": _measure(
            "squared distance from the tangent, per example",
            "the zannis' best response",
            "exact",
            {name: {"now": now[name], "if_held_for_the_last_window": stale[name]} for name in now},
        ),
    }
