# The baseline for mnist-rm: plain Adam, which never sleeps, with cosine decay.
# deepgames run mnist-adam
data: {name: mnist}
network:
  - {dense: 256, gates: [relu]}
  - {dense: 256, gates: [relu]}
  - {dense: outputs}
player:
  name: optax.adam
  whole: true
  learning_rate: {name: optax.cosine_decay_schedule, init_value: 3e-3, decay_steps: rounds}
train: {epochs: 5, batch_size: 100}
