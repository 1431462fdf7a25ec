"""Which players find an equilibrium of Kuhn poker, in their last policy and in their average?"""

import optax
from common import arguments, print_table
from duels import Duel, adam, descent, matching, nprop

from deepgames import players
from deepgames.game.kuhn_poker import LINKS, kuhn_poker

RIVALS = {
    "regret matching": matching(players.regret_matching, (0.1, 100)),
    "predictive RM+": matching(players.predictive_regret_matching_plus, (0.1, 100)),
    "gradient descent": descent(players.ogd, (0.01, 10)),
    "optimistic descent": descent(players.optimistic_ogd, (0.01, 10)),
    "NProp": nprop((1e-4, 0.1)),
    "plain Adam": adam(optax.adam, (1e-4, 0.1)),
}


def main() -> None:
    options = arguments(__doc__, seeds=12).parse_args()
    rounds, trials = (20, 2) if options.quick else (10_000, 18)
    for link in list(LINKS)[: 1 if options.quick else None]:
        rows = []
        for name in list(RIVALS)[-2 if options.quick else 0 :]:
            duel = Duel(kuhn_poker(link=link), RIVALS[name], rounds, 0, together=12)
            tuned, row = duel.tune(trials), [name]
            for figure in ("average_nash_conv", "nash_conv"):
                setting, runs = duel.confirm(tuned[figure], options.seeds)
                median, worst = runs[figure].median(), runs[figure].max(skipna=False)
                row += [setting, f"{median:.2g}", f"{worst:.2g}"]
            rows.append(row)
        figures = [
            f"{of}: {what}" for of in ("average", "last") for what in ("step", "median", "worst")
        ]
        print_table([link, *figures], rows)


if __name__ == "__main__":
    main()
