"""Do no-regret players train a better GAN than Adam does, on a ring of eight Gaussians?"""

import optax
from common import arguments, interval, print_table
from duels import Duel, adam, descent, matching, nprop, optimistic_adam

from deepgames import players
from deepgames.game.ring_gan import MODES, ring_gan

RIVALS = {
    "regret matching": matching(players.regret_matching, (0.005, 0.5)),
    "gradient descent": descent(players.ogd, (0.005, 0.5)),
    "optimistic descent": descent(players.optimistic_ogd, (0.005, 0.5)),
    "NProp": nprop((2e-4, 0.02)),
    "optimistic Adam": adam(optimistic_adam, (2e-4, 0.02)),
    "plain Adam": adam(optax.adam, (2e-4, 0.02)),
}


def main() -> None:
    options = arguments(__doc__, seeds=8).parse_args()
    rounds, trials = (5, 2) if options.quick else (6000, 9)
    finals = {}
    for name in list(RIVALS)[-2 if options.quick else 0 :]:
        duel = Duel(ring_gan(), RIVALS[name], rounds, 128, together=1)
        finals[name] = duel.confirm(-duel.tune(trials)["coverage"], options.seeds)
    baseline = finals["plain Adam"][1]["coverage"]
    rows = [
        [
            name,
            setting,
            interval(runs["modes"], ".1f"),
            f"{sum(runs['modes'] == MODES)} of {len(runs)}",
            interval(runs["good_samples"], ".0%"),
            interval(runs["coverage"], ".0%"),
            interval(runs["coverage"] - baseline, ".0%"),
            interval(runs["average_coverage"], ".0%"),
        ]
        for name, (setting, runs) in finals.items()
    ]
    figures = ["modes", "runs with all 8", "good samples", "coverage", "less Adam's"]
    print_table(["player", "step", *figures, "coverage of average weights"], rows)


if __name__ == "__main__":
    main()
