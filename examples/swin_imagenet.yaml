# Swin-T on ImageNet with the recipe of Liu et al. 2021, and 8 of its 12 blocks on each of 8 GPUs.
# This has not been run to the end. Remove `subnetworks` for plain data parallelism.
#   covey run examples/swin_imagenet.yaml data.path=imagenet/train data.val_path=imagenet/val --procs 8
rounds: {epochs: 300}
data:
  name: image_folder
  path: ../data/imagenet/train
  val_path: ../data/imagenet/val
  size: 224
  split: {name: iid, clients: 8}
  augment: [{name: mixup, alpha: 0.8}, {name: cutmix, alpha: 1.0}]
model: {name: swin, drop_path: 0.2}
loss: {name: cross_entropy, label_smoothing: 0.1}
metrics: [top5_accuracy]
client:
  optimizer: {name: adamw, lr: 0.001, weight_decay: 0.05}
  no_decay: true
  scale_lr: {by: clients, base_batch: 1024}
  schedule: {name: cosine, warmup: {epochs: 20}, start_lr: 1e-6, cooldown: {epochs: 10}, min_lr: 1e-5}
  clip_norm: 5
  batch_size: 128
  drop_last: true
  steps: 50
algorithm: sync_sgd
subnetworks: {name: blocks, keep: 0.67}
precision: fp16
evaluate: {every: {epochs: 5}}
