seed: 0
rounds: 4
data:
  name: digits
  split:
    name: iid
    clients: 2
  holdout:
    val: 0.0
    test: 0.0
    by: samples
  augment: []
model:
  name: linear
  init_from: null
loss: null
metrics: []
client:
  optimizer:
    name: sgd
    lr: 0.05
    momentum: 0.9
  batch_size: 32
  shuffle: true
  drop_last: false
  epochs: null
  steps: 3
  schedule:
    name: constant
  clip_norm: null
  accumulate: 1
  no_decay: false
  scale_lr: null
algorithm:
  name: local_sgd
  average_optimizer_state: false
aggregate: null
outer:
  name: sgd
  schedule:
    name: constant
  lr: 1.0
  momentum: 0.5
  nesterov: false
topology:
  name: star
  sample: null
  sampling: uniform
availability: 1.0
subnetworks: null
privacy: null
audit: null
compression: []
filters: []
personalize: null
faults: null
early_stop: null
evaluate:
  every: null
  val_every: null
  test_every: null
  batch_size: null
  clients: false
  finetune: 0
checkpoint:
  every:
    minutes: 3.0
  best: null
record:
  clients: false
  client_models: false
  profile: false
time_limit: null
track: []
executor: auto
placement: balanced
device: cpu
precision: fp32
