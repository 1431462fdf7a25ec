# NProp with a low-rank curvature matrix shared by each layer, on MNIST, 784-256-256-10.
# deepgames run mnist-nprop
data: {name: mnist}
network:
  - {dense: 256, gates: [relu]}
  - {dense: 256, gates: [relu]}
  - {dense: outputs}
player:
  name: nprop_shared
  learning_rate:
    name: optax.cosine_onecycle_schedule
    transition_steps: rounds
    peak_value: 0.04
    pct_start: 0.1
  epsilon: 0.01
  rank: 16
train: {epochs: 2, batch_size: 100}
