# 16 clients with very unequal labels, and no server. Compare the graphs with:
#   covey sweep examples/gossip.yaml 'topology=[isolated, ring, exponential, complete]' --out runs/gossip
rounds: 100
data:
  name: fashion_mnist
  split: {name: dirichlet, clients: 16, alpha: 0.3}
model: {name: mlp, hidden: [100]}
client:
  optimizer: {name: sgd, lr: 0.05}
  steps: 10
algorithm: local_sgd
topology: ring
evaluate: {every: 10, clients: true}
