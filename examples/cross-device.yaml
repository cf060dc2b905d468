# The benchmark's cross-device workload. Fashion-MNIST is downloaded unless data.path names its folder.
rounds: 20
data:
  name: fashion_mnist
  split: {name: iid, clients: 3000}
model: mlp
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 10
topology: {name: star, sample: 200}
evaluate: {every: 20}
