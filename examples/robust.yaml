# A fifth of the clients send ten times their update, reversed. Compare the aggregators with:
#   covey sweep examples/robust.yaml --out runs/robust \
#     'aggregate=[mean, median, {name: trimmed_mean, fraction: 0.2}, {name: krum, faulty: 4, select: 12}]'
rounds: 40
data:
  name: fashion_mnist
  split: {name: dirichlet, clients: 20, alpha: 1}
model: {name: mlp, hidden: [100]}
client:
  optimizer: {name: sgd, lr: 0.1}
  steps: 20
faults: {name: negate, fraction: 0.2, scale: 10}
aggregate: median
