rounds: 40
data:
  name: digits
  split: {name: dirichlet, clients: 20, alpha: 0.3}
model: {name: mlp, hidden: [64]}
client: {optimizer: {name: sgd, lr: 0.1}, batch_size: 16, epochs: 3}
algorithm: {name: feddyn.py:FedDyn, alpha: 0.05}
topology: {name: star, sample: 5}
