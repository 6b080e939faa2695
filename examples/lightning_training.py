"""A neural ODE in Lightning: warm-started, trained on rollouts, then analysed as any field."""

import sys

import lightning

import torchvf

lightning.seed_everything(0)
y, t, _ = torchvf.systems.van_der_pol().sample(40, 80, noise=0.03, duration=8)
quick = "--quick" in sys.argv

model = torchvf.NeuralODE(warm_start=True)
data = torchvf.TrajectoryDataModule(y, t, batches=2 if quick else 25)
trainer = lightning.Trainer(max_epochs=1 if quick else 5, logger=False, enable_checkpointing=False)
trainer.fit(model, datamodule=data)

field = model.field
print(field.report)
for found in torchvf.fixed_points(field):
    print(found.kind, found.eigenvalues, "(the system has 0.5 ± 0.866i)")
print(f"period {torchvf.limit_cycle(field).period:.2f} (the system has 6.66)")
torchvf.plot.portrait(field).figure.savefig("example-network.png")
