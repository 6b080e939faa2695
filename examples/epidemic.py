"""The rates of an epidemic, and its susceptibles, from noisy counts of the infected alone."""

import numpy as np
from scipy.integrate import odeint

import torchvf

days = np.arange(80.0)
truth = odeint(lambda x, _: [-3e-5 * x[0] * x[1], (3e-5 * x[0] - 0.1) * x[1]], [9980, 20], days)
infected = truth[:, 1] + 50 * np.random.default_rng(0).standard_normal(len(days))
data = torchvf.Trajectories(infected, days, names=["I"])

model = {"S": "-beta*S*I", "I": "beta*S*I - gamma*I"}
field = torchvf.ParametricField(model).fit(data)
print(field.equations())
print(f"Susceptible at first: {field.denoise(data, full=True)[0, 1]:.0f}")
