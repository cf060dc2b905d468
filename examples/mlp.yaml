# The benchmark's mlp workload. Fashion-MNIST is downloaded unless data.path names its folder.
rounds: 20
data:
  name: fashion_mnist
  split: {name: iid, clients: 100}
model: mlp
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 10
topology: {name: star, sample: 10}
evaluate: {every: 20}
