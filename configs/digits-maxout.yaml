# Maxout with dropout on digits: 96 players a layer make 32 units of 3.
# deepgames run digits-maxout
data: {name: digits}
network:
  - {dense: 96, gates: [{maxout: 3}, {dropout: 0.1}]}
  - {dense: 96, gates: [{maxout: 3}]}
  - {dense: outputs}
player: {name: optax.adam, learning_rate: 3e-3}
train: {epochs: 30, batch_size: 32}
