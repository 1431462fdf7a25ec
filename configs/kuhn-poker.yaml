# Kuhn poker between two small policy networks. Their average policy nears an equilibrium.
# deepgames run kuhn-poker
teams: {name: kuhn_poker, width: 16, link: sine}
player: {name: optimistic_ogd, learning_rate: 0.3}
train: {rounds: 10000, log_every: 250, in_turn: true, average: true, minimise: average_nash_conv}
