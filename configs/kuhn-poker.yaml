# Kuhn poker between two small policy networks. Their average policy nears an equilibrium.
# deepgames run kuhn-poker
teams: {name: kuhn_poker, width: 16, link: sine}
player: {name: regret_matching, first_step: 0.75}
within: {name: l1_ball, radius: 20}
train: {rounds: 10000, log_every: 250, in_turn: true, average: true, minimise: average_nash_conv}
