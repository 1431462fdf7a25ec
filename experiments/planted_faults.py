"""Can the ledger name a layer with a planted fault more often than the usual signs do?

Four families of statistics each have twelve variants. Variants and thresholds are chosen on tuning
seeds, and scored on others. No detector sees a healthy run to compare with.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from common import print_table
from scipy import stats

import deepgames as dg
from deepgames import lab
from deepgames.analysis.movement import JUDGED_KINDS, against_the_rest, movements, suspects
from deepgames.lab.config.built_ins import warmup_decay
from deepgames.network.stock.transformer import Transformer
from deepgames.units.ledger import accounts

HEALTHY = "none"
FAULTS = {  # what one layer's rate, and its first weights, are multiplied by
    HEALTHY: (1, 1),
    "rate ÷ 30": (1 / 30, 1),
    "rate × 30": (30, 1),
    "frozen": (0, 1),
    "start × 30": (1, 30),
    "start ÷ 30": (1, 1 / 30),
}
STRETCHES, CONTEXT, FIRST_HELD_OUT_SEED, FALSE_ALARMS = 10, 32, 1000, 0.05
WINDOWS = {"whole run": (0, 10), "first tenth": (0, 1), "second half": (5, 10)}  # in stretches
Variant = tuple[str, str, str]  # a family, a statistic and a window
Rule = tuple[Variant, int]  # with 1 to suspect the highest layer, or -1 the lowest


class Setting(NamedTuple):
    model: nn.Module
    error: Callable[..., jax.Array]
    optimiser: Callable[[Any], optax.GradientTransformation]
    rate: float  # each seed draws its own, within a factor of 2 of this
    train: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    batch: int
    rounds: int
    tuning_seeds: int
    held_out_seeds: int


class MLP(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = nn.relu(nn.Dense(32)(x))
        return nn.Dense(10)(x)


def settings(text: Path, quick: bool) -> dict[str, Setting]:
    digits = lab.load_data(name="digits")
    train, test = (
        (digits.x[rows].reshape(-1, 64), digits.y[rows])
        for rows in (digits.rows["train"], digits.rows["test"])
    )
    letters, ids = np.unique(list(text.read_text("utf-8")), return_inverse=True)
    if len(ids) < 100 * CONTEXT:
        raise SystemExit(f"{text} is too short: it has only {len(ids)} characters.")
    windows = np.lib.stride_tricks.sliding_window_view(ids.astype(np.int32), CONTEXT + 1)[::CONTEXT]
    cut = int(0.9 * len(windows))
    lines = [(part[:, :-1], part[:, 1:]) for part in (windows[:cut], windows[cut : cut + 256])]
    mlp = MLP(2 if quick else 4), dg.errors.cross_entropy
    length = (100, 2, 2) if quick else (600, 24, 60)
    rounds, *seeds = length if quick else (300, 14, 30)
    return {
        "MLP, Adam": Setting(*mlp, optax.adam, 0.005, train, test, 32, *length),
        "MLP, SGD": Setting(*mlp, optax.sgd, 0.1, train, test, 32, *length),
        "transformer, Adam": Setting(
            Transformer(len(letters), CONTEXT, width=8 if quick else 32, depth=1 if quick else 2),
            dg.errors.sequence_cross_entropy,
            lambda rate: optax.adam(warmup_decay(rate, rounds)),
            0.01,
            *lines,
            8,
            rounds,
            *seeds,
        ),
    }


class Trainer:
    """One compilation plays every run of a setting, since the fault is an argument."""

    def __init__(self, setting: Setting) -> None:
        game = dg.Game(setting.model, setting.error, dg.whole(optax.identity()))
        shapes = jax.eval_shape(game.init, jax.random.key(0), setting.train[0][:1])
        self.setting, self.layers, self.compiled = setting, game.roster(shapes), jax.jit(self.train)
        self.names = [n for n in shapes.division.order if self.layers[n].kind in JUDGED_KINDS]

    def scaled(self, tree: Any, layer: jax.Array, factor: jax.Array) -> Any:
        groups = self.layers.group(tree)
        for index, name in enumerate(self.names):
            groups[name] = [jnp.where(index == layer, factor, 1) * own for own in groups[name]]
        return self.layers.ungroup(groups)

    def train(self, seed: Any, rate: Any, layer: Any, factors: Any) -> Any:
        """The first and last weights, two losses, and each layer's record after each stretch."""
        setting, (x, y) = self.setting, map(jnp.asarray, self.setting.train)
        fault = optax.stateless(lambda updates, _: self.scaled(updates, layer, factors[0]))
        player = dg.whole(optax.chain(setting.optimiser(rate), fault))
        game = dg.Game(setting.model, setting.error, player)

        def one_round(carry: Any, rows: jax.Array) -> Any:
            state, metrics = game.step(carry[0], (x[rows], y[rows]))
            return (state, carry[0].params), metrics["loss"]

        def stretch(state: Any, table: jax.Array) -> Any:
            (state, before), losses = jax.lax.scan(one_round, (state, state.params), table)
            weights, before = self.layers.split(state.params), self.layers.split(before)
            record = {
                name: {
                    "weights": weights[name],
                    "step": jnp.linalg.norm(weights[name] - before[name]),
                    "gradients": own.gradients.value,
                    "played": own.played.value,
                    "squares": own.squares.value,
                    "reach": own.reach,
                }
                for name, own in accounts(state).items()
                if name in self.names
            }
            return state, (record, losses)

        model_key, data_key = jax.random.split(jax.random.key(seed))
        start = game.init(model_key, x[:1])
        start = start.replace(params=self.scaled(start.params, layer, factors[1]))
        shape = STRETCHES, setting.rounds // STRETCHES, setting.batch
        tables = jax.random.randint(data_key, shape, 0, len(x))
        end, (records, losses) = jax.lax.scan(stretch, start, tables)
        test_loss = setting.error(game.apply(end, setting.test[0]), setting.test[1]).mean()
        first = self.layers.split(start.params)
        return start.params, end.params, losses.mean(), test_loss, first, records

    def runs(self, seed: int) -> Iterator[dict[str, Any]]:
        """A run for each fault. They share their first weights, their rate and their batches."""
        rng = np.random.default_rng(seed)
        rate = np.float32(self.setting.rate * 2 ** rng.uniform(-1, 1))
        for fault, factors in FAULTS.items():
            layer = int(rng.integers(len(self.names)))
            start, end, online_loss, test_loss, first, records = jax.device_get(
                self.compiled(seed, rate, layer, np.float32(factors))
            )
            diverged = not np.isfinite(online_loss + test_loss)
            with np.errstate(all="ignore"):
                table = pd.DataFrame([statistics(first[n], records[n]) for n in self.names])
                scores = against_the_rest(np.maximum(table.to_numpy(), 1e-30))
                found = suspects(
                    self.layers, movements(self.layers, start, end), self.setting.rounds
                )
            yield {
                "seed": seed,
                "fault": fault,
                "layer": layer,
                "layers": len(self.names),
                "online_loss": float(online_loss),
                "test_loss": float(test_loss),
                "diverged": diverged,
                "scores": dict(zip(table, scores.T * (np.nan if diverged else 1), strict=True)),
                "warned_of": [] if diverged else [self.names.index(own.layer) for own in found],
            }


def statistics(first: np.ndarray, record: dict[str, np.ndarray]) -> dict[Variant, float]:
    """One layer's figure in every variant. A window's sums are differences of the ledger's."""
    norm, found = np.linalg.norm, {}
    weights = np.concatenate([first[None], record["weights"]]).astype(float)
    sums = [
        np.insert(record[key].astype(float), 0, 0, axis=0)
        for key in ("gradients", "played", "squares")
    ]
    for window, (a, b) in WINDOWS.items():
        gradients, played, squares = (own[b] - own[a] for own in sums)
        radius, length = np.sqrt(record["reach"][b - 1]), np.sqrt(squares.sum())
        regret, rate = played + radius * norm(gradients, axis=0), 2 * radius * np.sqrt(squares)
        # A layer with no gradient has no regret, and one whose sums overflowed has NaN.
        typical = np.median((regret / rate)[rate > 0]) if length > 0 else length
        start, end, steps = norm(weights[a]), norm(weights[b]), record["step"][a:b]
        mean = (weights[a:b] + weights[a + 1 : b + 1]).mean(axis=0) / 2
        centred, to_end = (abs(played.sum() - np.vdot(gradients, w)) for w in (mean, weights[b]))
        families = {
            "regret": {
                "mean unit's regret": regret.mean(),
                "median relative regret": typical,
                "layer's relative regret": regret.sum() / rate.sum(),
                "‖Σg‖ / √Σ‖g‖²": norm(gradients) / length,
            },
            "ledger and weights": {
                "Σ<g, w - mean w>": centred,
                "Σ<g, w - mean w> / (√Σ‖g‖² ‖first w‖)": centred / (length * start),
                "Σ<g, w - mean w> / (√Σ‖g‖² ‖mean w‖)": centred / (length * norm(mean)),
                "Σ<g, w - last w> / (√Σ‖g‖² ‖first w‖)": to_end / (length * start),
            },
            "gradient norm": {
                "√Σ‖g‖²": length,
                "√Σ‖g‖² a weight": length / np.sqrt(first.size),
                "√Σ‖g‖² / ‖first w‖": length / start,
                "√Σ‖g‖² / ‖last w‖": length / end,
            },
            "update to weight": {
                "‖one step‖ / ‖w‖": np.mean(steps / norm(weights[a + 1 : b + 1], axis=(1, 2))),
                "‖one step‖ / ‖first w‖": steps.mean() / start,
                "‖all steps‖ / ‖first w‖": norm(weights[b] - weights[a]) / start,
                "‖all steps‖ / ‖last w‖": norm(weights[b] - weights[a]) / end,
            },
        }
        for family, own in families.items():
            found |= {(family, name, window): value for name, value in own.items()}
    return found


def play(chosen: dict[str, Setting]) -> pd.DataFrame:
    """A row for each run."""
    rows = []
    for name, setting in chosen.items():
        trainer, held_out = (
            Trainer(setting),
            FIRST_HELD_OUT_SEED + np.arange(setting.held_out_seeds),
        )
        for seed in [*range(setting.tuning_seeds), *held_out.tolist()]:
            rows += [{"setting": name} | run for run in trainer.runs(seed)]
    return pd.DataFrame(rows)


def verdicts(runs: pd.DataFrame, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
    """For each run, how far its suspect stands out, and whether that is the layer at fault.

    A rule that has no figures, as in a run that diverged, suspects nobody.
    """
    variant, side = rule
    scores = [np.nan_to_num(side * own[variant], nan=0) for own in runs["scores"]]
    apart, suspect = np.array([(own.max(), own.argmax()) for own in scores]).T
    return apart, (suspect == runs["layer"].to_numpy()) & (apart > 0)


def rules_by_family(runs: pd.DataFrame) -> dict[str, list[Rule]]:
    found: dict[str, list[Rule]] = {}
    for variant, side in itertools.product(runs["scores"].iloc[0], (-1, 1)):
        found.setdefault(variant[0], []).append((variant, side))
    return found


def share(flags: Iterable[bool]) -> str:
    """A count, with the 95% Wilson interval of its share."""
    flags = list(flags)
    low, high = stats.binomtest(int(sum(flags)), len(flags)).proportion_ci(method="wilson")
    return f"{sum(flags)} ({100 * low:.1f} to {100 * high:.1f}%)"


def harm_table(runs: pd.DataFrame) -> None:
    rows = []
    for (setting, fault), own in runs.groupby(["setting", "fault"], sort=False):
        healthy = runs[(runs["setting"] == setting) & (runs["fault"] == HEALTHY)].set_index("seed")
        losses = own[~own["diverged"]].set_index("seed")[["online_loss", "test_loss"]]
        form = ".3f"
        if fault != HEALTHY:
            losses, form = (losses - healthy[losses.columns]).dropna(), "+.3f"
        quartiles = losses.quantile([0.5, 0.25, 0.75])
        cells = [f"{m:{form}} ({a:{form}} to {b:{form}})" for m, a, b in quartiles.T.to_numpy()]
        rows.append([setting, fault, *cells, own["diverged"].sum()])
    print_table(["setting", "fault", "online loss", "test loss", "diverged"], rows)


def naming_table(tuning: pd.DataFrame, held_out: pd.DataFrame) -> None:
    """Told the setting and the kind of fault, each family picks its best rule and must answer."""
    families, rows = rules_by_family(tuning), []
    for setting, runs in held_out[held_out["fault"] != HEALTHY].groupby("setting", sort=False):
        layers, named = runs["layers"].iloc[0], {family: [] for family in families}
        for fault, own in runs.groupby("fault", sort=False):
            known = tuning[(tuning["setting"] == setting) & (tuning["fault"] == fault)]
            rows.append([setting, fault, len(own), f"{len(own) / layers:.0f}"])
            for family, rules in families.items():
                best = rules[np.argmax([verdicts(known, rule)[1].sum() for rule in rules])]
                named[family] += list(right := verdicts(own, best)[1])
                rows[-1].append(right.sum())
        totals = map(share, named.values())
        rows.append([setting, "**all**", len(runs), f"{len(runs) / layers:.0f}", *totals])
    print_table(["setting", "fault", "runs", "by chance", *families], rows)


class Alarm(NamedTuple):
    """Two rules, each on its own scale. The one that stands out more names the layer."""

    rules: tuple[Rule, ...]
    scales: list[float]

    def verdicts(self, by_rule: dict[Rule, Any]) -> tuple[np.ndarray, np.ndarray]:
        apart, right = map(np.array, zip(*(by_rule[rule] for rule in self.rules), strict=True))
        apart = apart / np.array(self.scales)[:, None]
        return apart.max(axis=0), right[apart.argmax(axis=0), np.arange(right.shape[1])]


def threshold(apart: np.ndarray, runs: pd.DataFrame) -> float:
    """The lowest level that at most FALSE_ALARMS of the healthy runs exceed."""
    return np.quantile(apart[runs["fault"] == HEALTHY], 1 - FALSE_ALARMS, method="inverted_cdf")


def tuned_alarm(rules: list[Rule], runs: pd.DataFrame) -> tuple[Alarm, float]:
    by_rule = {rule: verdicts(runs, rule) for rule in rules}
    scales = {rule: threshold(apart, runs) for rule, (apart, _) in by_rule.items()}

    def named(alarm: Alarm) -> int:
        apart, right = alarm.verdicts(by_rule)
        return (right & (apart > threshold(apart, runs)))[runs["fault"] != HEALTHY].sum()

    pairs = itertools.combinations(rules, 2)
    best = max((Alarm(pair, [scales[rule] for rule in pair]) for pair in pairs), key=named)
    return best, threshold(best.verdicts(by_rule)[0], runs)


def alarm_tables(tuning: pd.DataFrame, runs: pd.DataFrame) -> None:
    """Told nothing, each family has one alarm for every setting and fault."""
    is_faulty, faults = (runs["fault"] != HEALTHY).to_numpy(), list(FAULTS)[1:]

    def column(sounded: np.ndarray, right: np.ndarray) -> list[Any]:
        named = sounded & right
        return [
            share(sounded[~is_faulty]),
            *(named[runs["fault"] == fault].sum() for fault in faults),
            share(named[is_faulty]),
            (sounded & ~right)[is_faulty].sum(),
        ]

    columns, chosen = {}, []
    for family, rules in rules_by_family(tuning).items():
        alarm, level = tuned_alarm(rules, tuning)
        apart, right = alarm.verdicts({rule: verdicts(runs, rule) for rule in alarm.rules})
        at_equal_rates = (right & (apart > threshold(apart, runs)))[is_faulty]
        columns[family] = [*column(apart > level, right), share(at_equal_rates)]
        for ((_, name, window), side), scale in zip(alarm.rules, alarm.scales, strict=True):
            way = "above" if side > 0 else "below"
            chosen.append([family, name, window, f"{np.exp(level * scale):.1f} times {way}"])
    warned = runs["warned_of"]
    right = np.array([own == [layer] for own, layer in zip(warned, runs["layer"], strict=True)])
    columns["the warning"] = [*column(warned.map(bool).to_numpy(), right), "not tuned to it"]
    healthy, faulty = (~is_faulty).sum(), is_faulty.sum()
    labels = [
        f"false alarms, of {healthy}",
        *(f"{fault}, of {healthy}" for fault in faults),
        f"all faults, of {faulty}",
        "a wrong layer named",
        f"all faults, at {int(FALSE_ALARMS * healthy)} false alarms",
    ]
    print_table(["runs", *columns], zip(labels, *columns.values(), strict=True))
    print_table(["family", "statistic", "window", "threshold"], chosen)


def report(runs: pd.DataFrame) -> None:
    is_held_out = runs["seed"] >= FIRST_HELD_OUT_SEED
    harm_table(runs[is_held_out])
    naming_table(runs[~is_held_out], runs[is_held_out])
    alarm_tables(runs[~is_held_out], runs[is_held_out])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file for the transformer")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="check that the study runs, with too few rounds and seeds to mean anything",
    )
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    report(play(settings(options.text, options.quick)))


if __name__ == "__main__":
    main()
