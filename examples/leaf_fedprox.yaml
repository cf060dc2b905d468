# FedProx on a LEAF file or folder, such as Synthetic(0.5, 0.5) from github.com/litian96/FedProx:
#   covey run examples/leaf_fedprox.yaml data.path=synthetic.json
rounds: 100
data:
  name: leaf
  path: ../data/synthetic.json
  holdout: {test: 0.2}
model: linear
client: {optimizer: {name: sgd, lr: 0.01}, batch_size: 10, epochs: 20}
algorithm: {name: fedprox, mu: 1}
topology: {name: star, sample: 10}
