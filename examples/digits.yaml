# FedAvg on scikit-learn's digits, split unevenly over 20 clients. `make demo` runs this.
rounds: 60
data:
  name: digits
  split: {name: dirichlet, clients: 20, alpha: 0.5}
model: {name: mlp, hidden: [128]}
client:
  optimizer: {name: sgd, lr: 0.2}
  batch_size: 16
  epochs: 3
topology: {name: star, sample: 10}
