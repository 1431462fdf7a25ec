"""The certificate's measures. Each says which loss it is about, against what, and how exactly."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from deepgames._xla.compiling import quick_jit
from deepgames.analysis import gaps
from deepgames.analysis.drift import switching_regret, window_regret
from deepgames.analysis.gating import gate_switches, shares_on
from deepgames.analysis.responses import Responses
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.replay import Replay
from deepgames.lab.certificate.unit_moves import Savings
from deepgames.lab.store.formatting import at_most
from deepgames.lab.store.results import layer_quantile
from deepgames.network.frozen import freeze
from deepgames.units.ledger import LedgerState, accounts, relative_regret, waking_regret
from deepgames.units.maps import linear_regret, map_regret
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

    (layer, switching), (worst, by_window) = largest("switching_regret"), largest("window_regret")
    at, ends = by_window.argmax(), found["window_regret"]["ends"]
    return [  # rounded up as ε is, or they could seem to be below it
        f"The data may change, so fixed weights are a weak rival. Against them, the largest regret "
        f"is ε. Against {found['switching_regret']['against']}, it is {at_most(switching.item())}, "
        f"in {layer}. Against the best weights for one window alone, it is "
        f"{at_most(by_window[at])}, in {worst} over rounds {ends[at] + 1:,} to {ends[at + 1]:,}."
    ]


def _measure(loss: str, against: str, kind: str, layers: Any, **more: Any) -> dict[str, Any]:
    return {"loss": loss, "against": against, "kind": kind, **more, "layers": layers}


def _by_layer(figures: Mapping[str, ArrayLike], *ledgers: LedgerState) -> dict[str, Any]:
    """A median is over the units that woke: by one ledger, or in each window between several."""
    books, layers = [accounts(ledger) for ledger in ledgers], {}
    for name, values in jax.device_get(dict(figures)).items():
        rounds = np.array([book[name].rounds for book in books])
        if len(books) == 1:
            median: Any = layer_quantile(values, rounds[0])
        else:
            median = list(map(layer_quantile, values, np.diff(rounds, axis=0)))
        layers[name] = {"max": values.max(axis=-1), "median": median, "values": values}
    return layers


def of_the_ledger(ledger: LedgerState, past: Savings, replayed: dict[str, Any]) -> dict[str, Any]:
    """Measures of the whole play that need no replay, though what was `replayed` adds to them."""
    external, relative = jax.device_get(
        quick_jit(lambda books: (waking_regret(books), relative_regret(books)))(ledger)
    )
    everyone, hindsight = np.concatenate(list(external.values())), past.as_layers()
    linear = [
        layer["max"] for layer in replayed.get("linear_regret", {}).get("layers", {}).values()
    ]
    for name, layer in hindsight.items():
        layer["wake_rate"] = past.worth[name]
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


def of_the_replay(experiment: Experiment, run: Replay) -> dict[str, Any]:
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
            _by_layer(window_regret(run.ledgers), *run.ledgers),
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
    return found | _gate_movement(experiment, run)


def nash_gaps(responses: Responses, now: Savings) -> dict[str, Any]:
    """Beside each bracket is what its move saves in the real network, without the penalty."""
    layers = now.as_layers()
    for name, layer in layers.items():
        layer["true_gain"] = np.full(len(layer["lower"]), np.nan)
        if "as_one_player" in layer:
            layer["as_one_player"]["true_gain"] = responses.true_falls(name, now.found[name])[0]
        elif found := now.found.get(name):
            layer["true_gain"][found.units] = responses.true_falls(name, found)
    against = f"{FIXED}, with zannis and other units frozen"
    return _measure("PS-Pred on the training set", against, "bracket", layers)


def kkt_gaps(kkt: Mapping[str, np.ndarray], ledger: LedgerState) -> dict[str, Any]:
    return _measure("PS-Grad on the training set", FIXED, "exact", _by_layer(kkt, ledger))


def gates(experiment: Experiment, responses: Responses, is_sample: bool) -> dict[str, Any]:
    """A sample can show that a unit is alive, but never that it is dead."""
    problem = responses.apply, responses.params, responses.data[0], experiment.shapes
    layers = {}
    for name, shares in shares_on(*problem, responses.chunk).items():
        asleep = np.flatnonzero(shares == 0)
        dead = None if is_sample and len(asleep) else asleep
        layers[name] = {"awake_share": shares.mean(), "values": shares}
        layers[name] |= {"asleep_units": asleep, "dead_units": dead}
    return layers


def _gate_movement(experiment: Experiment, run: Replay) -> dict[str, Any]:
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
            "layers": _by_layer(switches, *run.ledgers),
        },
        "zanni_gap": _measure(
            "squared distance from the tangent, per example",
            "the zannis' best response",
            "exact",
            {name: {"now": now[name], "if_held_for_the_last_window": stale[name]} for name in now},
        ),
    }
