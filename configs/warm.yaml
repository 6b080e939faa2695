# A network that is taught the fitted field, then fine-tuned on rollouts.
model:
  warm_start: true
data:
  system: van_der_pol
  test: 0.1
trainer:
  max_epochs: 8
