# The fitted field plus a small network that learns what the field missed.
model:
  residual: true
  net:
    class_path: torchvf.MLP
    init_args:
      width: 64
data:
  system: fitzhugh_nagumo
  field: knn
  test: 0.1
trainer:
  max_epochs: 8
