"""Training objectives for JAX: entropy, KL, cross-entropy, NLL and priors, composed into a MAP.

`jaxobj.fit` minimises them. `jaxobj.posterior` gives error bars and the marginal likelihood.
"""

from jaxobj._core.reduction import weighted_mean
from jaxobj._core.types import ArrayLike, PyTree, Shape
from jaxobj.distributions.asymmetric_laplace import AsymmetricLaplace
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.bernoulli import Bernoulli
from jaxobj.distributions.beta import Beta
from jaxobj.distributions.binomial import Binomial
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.censored import Censored
from jaxobj.distributions.dirichlet import Dirichlet
from jaxobj.distributions.empirical import Empirical
from jaxobj.distributions.gamma import Gamma
from jaxobj.distributions.huber import Huber
from jaxobj.distributions.independent import Independent
from jaxobj.distributions.laplace import Laplace
from jaxobj.distributions.linear_categorical import LinearCategorical
from jaxobj.distributions.log_normal import LogNormal
from jaxobj.distributions.logistic import Logistic
from jaxobj.distributions.mixture import Mixture
from jaxobj.distributions.multivariate_normal import MultivariateNormal
from jaxobj.distributions.negative_binomial import NegativeBinomial
from jaxobj.distributions.normal import Normal
from jaxobj.distributions.one_hot import OneHot
from jaxobj.distributions.poisson import Poisson
from jaxobj.distributions.streamed import streamed_mean
from jaxobj.distributions.student_t import StudentT
from jaxobj.distributions.tanh_normal import TanhNormal
from jaxobj.distributions.top_k import TopK
from jaxobj.distributions.truncated import Truncated
from jaxobj.distributions.tweedie import Tweedie
from jaxobj.distributions.weibull import Weibull
from jaxobj.distributions.zero_inflated import ZeroInflated
from jaxobj.information import (
    conditional_entropy,
    cross_entropy,
    entropy,
    js_divergence,
    kl_divergence,
    mutual_information,
    self_information,
)
from jaxobj.objectives.likelihood import LikelihoodObjective, map_objective, mle_objective
from jaxobj.objectives.losses import mse, nll
from jaxobj.objectives.minibatch import MinibatchObjective, minibatch
from jaxobj.objectives.objective import Objective, Terms
from jaxobj.objectives.observations import LogLikelihood, log_likelihood
from jaxobj.objectives.regularized import RegularizedObjective, regularized_objective
from jaxobj.objectives.variational import variational_objective
from jaxobj.priors.densities import elastic_net_prior, gaussian_prior, laplace_prior, prior_from
from jaxobj.priors.penalties import Penalty, l1_penalty, l2_penalty
from jaxobj.priors.prior import Prior
from jaxobj.priors.product import gaussian_product
from jaxobj.priors.selection import Select

__version__ = "0.3.0"

__all__ = [
    "ArrayLike",
    "AsymmetricLaplace",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Censored",
    "Dirichlet",
    "Distribution",
    "Empirical",
    "Gamma",
    "Huber",
    "Independent",
    "Laplace",
    "LikelihoodObjective",
    "LinearCategorical",
    "LogLikelihood",
    "LogNormal",
    "Logistic",
    "MinibatchObjective",
    "Mixture",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Objective",
    "OneHot",
    "Penalty",
    "Poisson",
    "Prior",
    "PyTree",
    "RegularizedObjective",
    "Select",
    "Shape",
    "StudentT",
    "TanhNormal",
    "Terms",
    "TopK",
    "Truncated",
    "Tweedie",
    "Weibull",
    "ZeroInflated",
    "conditional_entropy",
    "cross_entropy",
    "elastic_net_prior",
    "entropy",
    "gaussian_prior",
    "gaussian_product",
    "js_divergence",
    "kl_divergence",
    "l1_penalty",
    "l2_penalty",
    "laplace_prior",
    "log_likelihood",
    "map_objective",
    "minibatch",
    "mle_objective",
    "mse",
    "mutual_information",
    "nll",
    "prior_from",
    "regularized_objective",
    "self_information",
    "streamed_mean",
    "variational_objective",
    "weighted_mean",
]
