# A small ResNet of 8 blocks on Fashion-MNIST. docs/subnetworks.md has the commands and the results.
rounds: 30
data:
  name: fashion_mnist
  split: {name: iid, clients: 4}
model: {name: resnet, width: 24, stages: [8], stem: large, norm: group}
client:
  optimizer: {name: adamw, lr: 0.003, weight_decay: 0.05}
  no_decay: true
  schedule: {name: cosine, warmup: {fraction: 0.1}}
  clip_norm: 5
  batch_size: 16
  steps: 10
algorithm: sync_sgd
subnetworks: {name: blocks, keep: 0.5, equal_flops: true, rescale: true}
evaluate: {every: {fraction: 1}}
