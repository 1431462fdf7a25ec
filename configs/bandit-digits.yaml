# Digits as a 10-armed bandit. The online loss is the share of mistakes.
# deepgames run bandit-digits
data: {name: digits}
network:
  # Ten units that always say 1. The monitor wakes one, and is told only whether that was right.
  - dense: outputs
    init: zeros
    init_bias: 1
    gates:
      - wake_block: {blocks: 10, context: inputs, monitor: {name: linucb, width: 0.3}}
error: mistake
player: {name: still}
train: {rounds: 10000, batch_size: 1}
