# The benchmark's cnn workload. Fashion-MNIST is downloaded unless data.path names its folder.
rounds: 20
data:
  name: fashion_mnist
  split: {name: dirichlet, clients: 100, alpha: 0.5}
model: lenet
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 20
topology: {name: star, sample: 10}
evaluate: {every: 20}
