# A convnet with max-pooling and dropout on MNIST; each filter is a player.
# deepgames run mnist-conv
data: {name: mnist}
network:
  - {conv: 16, kernel: 5, padding: valid, gates: [relu, {max_pool: 2}]}
  - {conv: 32, kernel: 5, padding: valid, gates: [relu, {max_pool: 2}]}
  - {dense: 128, gates: [relu, {dropout: 0.25}]}
  - {dense: outputs}
player:
  name: optax.adam
  learning_rate: {name: optax.cosine_decay_schedule, init_value: 3e-3, decay_steps: rounds}
train: {epochs: 4, batch_size: 100}
