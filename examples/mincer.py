"""The return to schooling in the Mincer equation, on the Keane-Wolpin data."""

from pathlib import Path

import pandas as pd

import jaxreg

keane = pd.read_csv(Path(__file__).with_name("keane.csv"))
men = keane[keane.year == 87]
mincer = "lwage ~ educ + exper + I(exper**2)"

print("Frisch-Waugh-Lovell: schooling, with experience partialled out of it and of wages")
print(jaxreg.fwl(mincer, men, focus="educ").tidy().to_string(index=False))

print("\nLeaving experience out understates the return, since school years displace work years")
blocks = {"experience": ["exper", "I(exper**2)"]}
bias = jaxreg.omitted_variable_bias("lwage ~ educ", mincer, men, blocks=blocks)
print(f"{bias.short[1]:.5f} = {bias.long[1]:.5f} {bias.bias[1]:+.5f} (se {bias.se[1]:.5f})")

print("\nA group dummy and its interaction: do the two lines differ?")
by_race = jaxreg.ols("lwage ~ educ * black", men)
print(by_race, jaxreg.wald(by_race, "black = educ:black = 0"), sep="\n\n")

print("\nThe experience at which wages peak, from each man's own wage history")
panel = jaxreg.ols("lwage ~ exper + I(exper**2) | id", keane, cluster="id")
print(jaxreg.wald(panel, "-exper / (2 * I(exper**2))").tidy().to_string(index=False))
