# A softplus network on 10-bit parity. Its zannis play tangents and never sleep.
# deepgames run parity
data: {name: parity, bits: 10}
network:
  # Near 0 a softplus is almost quadratic, and parity is orthogonal to quadratics: start wide.
  - {dense: 128, init_scale: 8, gates: [softplus]}
  - {dense: outputs}
error: logistic
player: {name: optax.adam, learning_rate: 0.01}
train: {epochs: 1500, batch_size: 32, log_every: 2000}
