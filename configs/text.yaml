# A small transformer on your own text, with tuned AdamW: give data.path.
# deepgames run text data.path=book.txt
data: {path: null, format: text, context: 64}
model: {name: transformer, width: 64, depth: 2, heads: 4}
player:
  name: adamw
  learning_rate: {name: warmup_decay, peak_value: 0.008, steps: rounds}
  b1: 0.7
train: {rounds: 1200, batch_size: 16, log_every: 200}
