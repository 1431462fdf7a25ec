# Regret matching on MNIST, 784-256-256-10. It learns sparse weights.
# deepgames run mnist-rm
data: {name: mnist}
network:
  - {dense: 256, gates: [relu]}
  - {dense: 256, gates: [relu]}
  - {dense: outputs}
player: {name: regret_matching, first_step: 0.3}
within: {name: l1_ball, radius: 10}
train: {epochs: 5, batch_size: 100}
