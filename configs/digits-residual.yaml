# A residual convnet on digits.
# deepgames run digits-residual
data: {name: digits}
network:
  - {name: stem, conv: 16, kernel: 3, gates: [relu]}
  - {conv: 16, kernel: 3, gates: [relu]}
  - {name: block1, conv: 16, kernel: 3, plus: stem, gates: [relu]}
  - {conv: 16, kernel: 3, gates: [relu]}
  - {name: block2, conv: 16, kernel: 3, plus: block1, gates: [relu, {avg_pool: 2}]}
  - {dense: outputs}
player:
  name: optax.adam
  learning_rate: {name: optax.cosine_decay_schedule, init_value: 1e-2, decay_steps: rounds}
train: {epochs: 15, batch_size: 32}
