# A network from random weights, on a horizon that grows.
model:
  warm_start: false
data:
  system: van_der_pol
  test: 0.1
trainer:
  max_epochs: 40
