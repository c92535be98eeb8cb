"""Distributions for the components of a mixture, one a file."""

from jaxem.families.autoregressive import Autoregressive
from jaxem.families.bernoulli import Bernoulli
from jaxem.families.binomial import Binomial
from jaxem.families.categorical import Categorical
from jaxem.families.custom import from_log_density
from jaxem.families.exponential import Exponential
from jaxem.families.family import Family, Partition
from jaxem.families.gamma import Gamma
from jaxem.families.gaussian import Gaussian
from jaxem.families.linear_regression import LinearRegression
from jaxem.families.logistic_regression import LogisticRegression
from jaxem.families.multinomial import Multinomial
from jaxem.families.negative_binomial import NegativeBinomial
from jaxem.families.poisson import Poisson
from jaxem.families.product import Product
from jaxem.families.student_t import StudentT

__all__ = [
    "Autoregressive",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Exponential",
    "Family",
    "Gamma",
    "Gaussian",
    "LinearRegression",
    "LogisticRegression",
    "Multinomial",
    "NegativeBinomial",
    "Partition",
    "Poisson",
    "Product",
    "StudentT",
    "from_log_density",
]
