# A GAN on a ring of eight Gaussians. Its report has a picture of what it makes.
# deepgames run ring-gan
teams: {name: ring_gan, width: 32, spread: 0.05}
player: {name: optax.adam, learning_rate: 0.001, b1: 0.0, whole: true}
train: {rounds: 20000, batch_size: 128, log_every: 500, in_turn: true, maximise: coverage}
