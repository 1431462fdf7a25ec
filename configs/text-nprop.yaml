# The `text` preset, with rivals to race it against: give data.path.
# deepgames race text-nprop data.path=book.txt
data: {path: null, format: text, context: 64}
model: {name: transformer, width: 64, depth: 2, heads: 4}
player: nprop_optimiser
train: {rounds: 1200, batch_size: 16, log_every: 200}
race:
  against: [muon, adamw, soap]
  lengths: [0.25, 0.35, 0.5, 0.7, 0.85, 1.2]
