# distilgpt2 with four of its six layers on each of two clients. It needs the huggingface extra.
#   covey run examples/distilgpt2_blocks.yaml data.path=book.txt --procs 2
rounds: 12
data:
  name: text
  path: ../data/kjv.txt   # bible -f gen1:1-rev22:21 > data/kjv.txt
  context: 64
  split: {name: iid, clients: 2}
  holdout: {test: 0.001}
model: {name: huggingface, repo: distilbert/distilgpt2, task: causal_lm}
metrics: [perplexity]
client: {optimizer: {name: adamw, lr: 0.0001}, batch_size: 2, clip_norm: 1}
algorithm: sync_sgd
subnetworks: {name: blocks, keep: 0.67}
evaluate: {every: 4}
