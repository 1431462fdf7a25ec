# A small transformer on your own text, played by NProp with nothing to tune: give data.path.
# deepgames run text data.path=book.txt
data: {path: null, format: text, context: 64}
model: {name: transformer, width: 64, depth: 2, heads: 4}
player: nprop_optimiser
train: {rounds: 1200, batch_size: 16, log_every: 200}
