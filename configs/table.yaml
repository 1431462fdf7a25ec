# Your own table: give data.path and data.target.
# deepgames run table data.path=wine.csv data.target=quality
data: {path: null, target: null}
network:
  - {dense: 64, gates: [relu]}
  - {dense: 32, gates: [relu]}
  - {dense: outputs}
player:
  name: optax.adam
  learning_rate: 1e-3
train: {epochs: 30, batch_size: 32}
