# Your own recording: torchvf train -c configs/file.yaml --data.path FILE
# To edit these settings: torchvf train -c configs/file.yaml --print_config > mine.yaml
model:
  warm_start: true
data:
  path: runs.csv  # a table, .xlsx, .npz, .mat or .h5, or a list of them
  time: null  # these three are needed only where the columns have unusual names
  trajectory: null
  columns: null
  inputs: null  # columns that drive the system, such as [force]
  periods: null  # angles, such as {heading: 360}
  delays: null  # auto, or a number, where the columns are not a full state
trainer:
  max_epochs: 20
