"""One measured column is not a state. Delays make it one, and forecasts are in that column."""

import torchvf

y, t, _ = torchvf.systems.van_der_pol().sample(10, 250, noise=0.03, duration=25)
position = torchvf.Trajectories(y[1:, :, :1], t, names=["position"])
print("Without delays:", torchvf.SmoothField().fit(position).report.verdict)

field = torchvf.SmoothField().fit(position.embed())
print(field.layout.embedding, field.report.verdict)

history, later = y[0, :80, 0], y[0, 80:, 0]  # of a trajectory that was not fitted
forecast = field.forecast(history, t[:80], t[80:])
print(f"forecast error {(forecast.mean - later).square().mean().sqrt() / later.std():.1%}")
torchvf.plot.forecast(field, history, t[:80], t[80:]).figure.savefig("example-delays.png")
