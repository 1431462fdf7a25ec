# GPT-2-small's sizes, played by NProp, for an accelerator: give GPT-2's token ids as data.path.
# deepgames run gpt2 data.path=fineweb10B
# That is a folder of llm.c shards. One .npy file, or a plain .bin file of uint16, serves too.
# A round is 524,288 tokens, in 32 parts.
data: {path: null, format: text, tokens: ids, dtype: uint16, vocabulary: 50304, context: 1024}
model: {name: gpt, width: 768, depth: 12, heads: 12, remat: false}
player: nprop_optimiser
train: {rounds: 5000, batch_size: 512, accumulate: 32, precision: bfloat16, log_every: 125}
