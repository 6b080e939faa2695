"""An augmented neural ODE in Lightning: one measured column, and hidden ones that a fit finds."""

import sys

import lightning

import torchvf

lightning.seed_everything(0)
y, t, _ = torchvf.systems.van_der_pol().sample(15, 40, noise=0.02, duration=8)
y, quick = y[..., :1], "--quick" in sys.argv

model = torchvf.NeuralODE()
data = torchvf.TrajectoryDataModule(y[1:], t, hidden=True, batches=2 if quick else 25)
trainer = lightning.Trainer(max_epochs=1 if quick else 5, logger=False, enable_checkpointing=False)
trainer.fit(model, datamodule=data)

ahead = model.field.forecast(y[0, :15], t[:15], t[15:]).mean
print("the state:", model.field.layout.names)
print(f"a new run's forecast is off by {(ahead - y[0, 15:]).square().mean().sqrt():.3f}")
