# A byte-level GPT of 8 blocks on real text. docs/subnetworks.md has the commands and the results.
rounds: 40
data:
  name: text
  path: ../../data/kjv.txt   # bible -f gen1:1-rev22:21 > data/kjv.txt
  context: 64
  split: {name: iid, clients: 4}
  holdout: {test: 0.02}
model: {name: gpt, layers: 8, width: 64, heads: 4}
client:
  optimizer: {name: adamw, lr: 0.004, betas: [0.9, 0.95], weight_decay: 0.1}
  no_decay: true
  schedule: {name: cosine, warmup: {fraction: 0.1}}
  clip_norm: 1
  batch_size: 6
  steps: 10
algorithm: sync_sgd
subnetworks: {name: blocks, keep: 0.5, equal_flops: true, rescale: true}
evaluate: {every: {fraction: 1}}
