# A CSV with a column that names the client:
#   python examples/table/make_csv.py tumours.csv
#   covey run examples/table/config.yaml data.path=tumours.csv --out runs/tumours
#   covey predict runs/tumours tumours.csv
rounds: 20
data:
  name: table
  path: tumours.csv
  client: site
  target: diagnosis
  standardize: true
  class_weights: balanced
  holdout: {test: 0.25}
model: {name: mlp, hidden: [16]}
metrics: [auroc]
client: {optimizer: {name: sgd, lr: 0.1}, batch_size: 16}
