# A monitor wakes one of three linear players, on regimes that maxout cannot fit.
# deepgames run adaptive-maxout
data: {name: regimes}
network:
  - dense: 3
    gates:
      - adaptive_maxout:
          k: 3
          monitor:
            name: softmax_policy
            player: {name: optax.adam, learning_rate: 0.01}
            exploration: 0.05
            loss_range: [0, 10]
player:
  name: optax.adam
  learning_rate: {name: optax.cosine_decay_schedule, init_value: 0.1, decay_steps: rounds}
train: {epochs: 10, batch_size: 8}
