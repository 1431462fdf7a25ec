# A softplus network on 8-bit parity. Its zannis play tangents and never sleep.
# deepgames run parity
data: {name: parity, bits: 8}
network:
  - {dense: 64, gates: [softplus]}
  - {dense: outputs}
error: logistic
player: {name: optax.adam, learning_rate: 0.05}
train: {epochs: 400, batch_size: 32, log_every: 100}
