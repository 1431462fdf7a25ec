# The races of nprop_races.md: give data.path.
data: {path: null, format: text, context: 32, evaluated: 1024}
model: {name: transformer, width: 64, depth: 2, heads: 2}
player: nprop_optimiser
train: {rounds: 1200, batch_size: 16}
race:
  against: [muon, muonh, normuon, soap]
  lengths: []
  # Each starts from the low momenta that suit a small batch, so as not to spend trials on them.
  rivals:
    muon: {player: {learning_rate: 0.03, momentum: 0.85, b1: 0.7}}
    muonh: {player: {learning_rate: 0.05, momentum: 0.85, b1: 0.7}}
    normuon: {player: {learning_rate: 0.03, momentum: 0.85, b1: 0.7}}
    soap: {player: {learning_rate: 0.016, b1: 0.8}}
    adamw: {player: {learning_rate: 0.005, b1: 0.7}}
