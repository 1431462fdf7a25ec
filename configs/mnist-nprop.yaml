# NProp with a curvature matrix shared by each layer, on MNIST, 784-256-256-10.
# deepgames run mnist-nprop
data: {name: mnist}
network:
  - {dense: 256, gates: [relu]}
  - {dense: 256, gates: [relu]}
  - {dense: outputs}
player:
  name: nprop_shared
  learning_rate: {name: optax.cosine_decay_schedule, init_value: 0.02, decay_steps: rounds}
  epsilon: 0.003
train: {epochs: 2, batch_size: 100}
