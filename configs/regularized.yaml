# A cold start on scarce data, held near the fitted field where that can be trusted.
model:
  warm_start: false
  regularization: 1.0
data:
  system: van_der_pol
  trajectories: 5
  samples: 40
trainer:
  max_epochs: 20
